//! Loading, setting and exporting weights.

use std::collections::HashMap;

use candle_core::safetensors;

use crate::support::*;

#[test]
fn varmap_save_writes_the_trained_weights_for_every_reader() -> Result<()> {
    let ((model, varmap), folder) = (Mlp::seeded(0)?, tempfile::tempdir()?);
    let path = folder.path().join("weights.safetensors");
    model.train(&mut initialize(&varmap, None, OptLevel::O2)?.1, 0..5)?;
    varmap.save(&path)?;

    let builders = [
        nn::VarBuilder::from_buffered_safetensors(std::fs::read(&path)?, DType::F32, CPU)?,
        Pretrained::open(&[&path], &VarMap::new())?.constants(DType::F32, CPU),
    ];
    for vb in builders {
        assert_close(&Mlp::new(vb)?.0[1].weight(), &model.0[1].weight(), 0.0);
    }
    for initialized in [false, true] {
        let (_other, other_map) = Mlp::seeded(1)?;
        let handle = if initialized {
            initialize(&other_map, None, OptLevel::O1)?.0
        } else {
            Fp8Model::new(&other_map)
        };
        handle.load(&path)?;
        assert_eq!(snapshot(&other_map), snapshot(&varmap));
    }
    Ok(())
}

#[test]
fn an_export_has_the_names_and_shapes_that_went_in() -> Result<()> {
    let ((_, source), folder) = (Mlp::seeded(0)?, tempfile::tempdir()?);
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    source.save(&input)?;
    let varmap = VarMap::new();
    let model = Mlp::new(Pretrained::open(&[&input], &varmap)?.variables(DType::F32, CPU))?;
    let handle = initialize(&varmap, None, OptLevel::O2)?.0;
    drop(model);
    for dtype in [None, Some(DType::F32), Some(DType::F16), Some(DType::BF16)] {
        dtype.map_or_else(|| handle.export(&output), |dtype| handle.export_as(&output, dtype))?;
        let (written, original) =
            (safetensors::load(&output, CPU)?, safetensors::load(&input, CPU)?);
        assert_eq!(written.len(), original.len());
        for (name, tensor) in original {
            assert_eq!(written[&name].dtype(), dtype.unwrap_or(DType::F32));
            assert_close(
                &written[&name],
                &tensor,
                if dtype == Some(DType::BF16) { 4e-3 } else { 5e-4 },
            );
        }
    }
    let good = std::fs::read(&output)?;
    assert_fails!(handle.export_as(&output, DType::U8), Error::WrongDtype { .. });
    handle.set([("c.bias", Tensor::full(1e6f32, 8, CPU)?)])?;
    assert_fails!(handle.export_as(&output, DType::F16), Error::Mismatch { .. });
    assert_eq!(std::fs::read(&output)?, good);
    Ok(())
}

#[test]
fn load_and_set_are_all_or_nothing() -> Result<()> {
    let ((_model, varmap), folder) = (Mlp::seeded(0)?, tempfile::tempdir()?);
    let handle = initialize(&varmap, None, OptLevel::O2)?.0;
    let (before, path) = (snapshot(&varmap), folder.path().join("weights"));
    let good: HashMap<_, _> = Mlp::seeded(1)?
        .1
        .data()
        .lock()
        .unwrap()
        .iter()
        .map(|(name, var)| (name.clone(), var.detach()))
        .collect();
    let wrong = [
        normal(0, &[8, 31]),
        Tensor::full(1e6f32, (8, 32), CPU)?,
        Tensor::zeros((8, 32), DType::U32, CPU)?,
    ];
    for bad in wrong.into_iter().map(Some).chain([None]) {
        let mut tensors = good.clone();
        tensors.remove("c.weight");
        tensors.extend(bad.clone().map(|bad| ("c.weight".to_owned(), bad)));
        safetensors::save(&tensors, &path)?;
        assert_fails!(handle.load(&path), Error::Mismatch { name, .. } if name == "c.weight");
        let last = bad.map_or(("typo", normal(0, &[1])), |bad| ("c.weight", bad));
        assert_fails!(
            handle.set([("a.weight", good["a.weight"].clone()), last]),
            Error::Mismatch { .. } | Error::UnknownVariable { .. }
        );
        assert_eq!(snapshot(&varmap), before);
    }
    handle.set(&good)?;
    assert_close(&entry(&varmap, "a.weight"), &good["a.weight"], 5e-4);
    Ok(())
}

#[test]
fn seeded_variables_depend_on_seed_and_name_alone_and_have_their_distribution() -> Result<()> {
    let build = |seed: u64, names: [&str; 2]| -> Result<Snapshot> {
        let varmap = VarMap::new();
        names
            .into_iter()
            .try_for_each(|name| nn::linear(200, 300, seeded(&varmap, seed).pp(name)).map(drop))?;
        Ok(snapshot(&varmap))
    };
    let first = build(0, ["x", "y"])?;
    assert!(
        first == build(0, ["y", "x"])?
            && first["x.weight"] != first["y.weight"]
            && first != build(1, ["x", "y"])?
    );
    let variance =
        |name: &str| first[name].iter().map(|x| x * x).sum::<f64>() / first[name].len() as f64;
    assert!(
        (variance("x.weight") * 100.0 - 1.0).abs() < 0.03
            && (variance("x.bias") * 600.0 - 1.0).abs() < 0.15
    );
    Ok(())
}
