//! Curves over the steps of a run, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// A label, and its points of a step and a value.
pub type Curve = (String, Vec<(f64, f64)>);

/// The curves of one quantity.
pub struct Panel<'a> {
    /// It stands above them.
    pub title: &'a str,
    /// It names the vertical axis.
    pub quantity: &'a str,
    /// Points that are not finite are left out, and two points alone stay dots, since a line between them would
    /// suggest a measured curve.
    pub curves: Vec<Curve>,
}

/// One below another.
pub fn panels(panels: &[Panel]) -> Result<String> {
    let mut svg = String::new();
    {
        let area =
            SVGBackend::with_string(&mut svg, (720, 400 * panels.len() as u32)).into_drawing_area();
        area.fill(&WHITE)?;
        let parts = area.split_evenly((panels.len(), 1));
        panels.iter().zip(&parts).try_for_each(|(panel, part)| draw(panel, part))?;
        area.present()?;
    }
    Ok(svg)
}

fn draw(
    Panel { title, quantity, curves }: &Panel,
    area: &DrawingArea<SVGBackend, Shift>,
) -> Result<()> {
    let finite = |points: &[(f64, f64)]| {
        points.iter().copied().filter(|point| point.1.is_finite()).collect::<Vec<_>>()
    };
    let all: Vec<_> = curves.iter().flat_map(|(_, points)| finite(points)).collect();
    let span = |values: Vec<f64>| {
        let (low, high) =
            (values.iter().copied().reduce(f64::min), values.iter().copied().reduce(f64::max));
        let (low, high) = (low.unwrap_or(0.0), high.unwrap_or(1.0));
        let margin = ((high - low) * 0.03).max(1e-3);
        low - margin..high + margin
    };
    let (steps, values) = all.into_iter().unzip();
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(span(steps), span(values))?;
    let whole = |step: &f64| if step.fract() == 0.0 { format!("{step:.0}") } else { String::new() };
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_label_formatter(&whole)
        .x_desc("step")
        .y_desc(*quantity)
        .draw()?;
    for ((label, points), colour) in curves.iter().zip(COLOURS.into_iter().cycle()) {
        let style = colour.stroke_width(2);
        let points = finite(points);
        let dot = move |point| Circle::new(point, 3, colour.filled());
        if points.len() <= 2 {
            let dots = chart.draw_series(points.into_iter().map(dot))?;
            dots.label(label).legend(move |(x, y)| Circle::new((x + 9, y), 3, colour.filled()));
        } else {
            let line = chart.draw_series(LineSeries::new(points, style))?;
            line.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .border_style(BLACK)
        .draw()?;
    Ok(())
}
