//! Loss curves as SVG.

use anyhow::Result;
use plotters::prelude::*;

const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// One line of `(step, loss)` points for each label. Points that are not finite are left out, and two
/// points alone stay dots, since a line between them would suggest a measured curve.
pub fn loss_curves(title: &str, curves: &[(String, Vec<(f64, f64)>)]) -> Result<String> {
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
    let (steps, losses) = all.into_iter().unzip();
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (720, 400)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(56)
            .build_cartesian_2d(span(steps), span(losses))?;
        let whole =
            |step: &f64| if step.fract() == 0.0 { format!("{step:.0}") } else { String::new() };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_label_formatter(&whole)
            .x_desc("step")
            .y_desc("loss")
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
                line.label(label)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
            }
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .border_style(BLACK)
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}
