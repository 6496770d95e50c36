use msamp::Pretrained;

use super::{Reference, data, layer, tensors_in};
use crate::support::*;

/// `b` and `c` of the file, the latter with three classes, and a new `extra`.
fn rebuild(vb: nn::VarBuilder) -> candle_core::Result<[nn::Linear; 3]> {
    Ok([
        nn::linear(32, 32, vb.pp("b"))?,
        nn::linear(32, 3, vb.pp("c"))?,
        nn::linear_no_bias(3, 3, vb.pp("extra"))?,
    ])
}

#[test]
fn a_new_head_is_initialized_and_listed() -> Result<()> {
    let build = |seed| -> Result<_> {
        let varmap = VarMap::new();
        let weights = Reference::files(&varmap)?.allow_new(|_| true).seed(seed);
        rebuild(weights.variables(DType::F32, CPU))?;
        Ok((weights.report(), snapshot(&varmap)))
    };
    let (report, found) = build(0)?;
    assert_eq!(report.loaded, ["b.bias", "b.weight"]);
    assert_eq!(report.initialized, ["c.bias", "c.weight", "extra.weight"]);
    assert_eq!(report.unused, ["a.bias", "a.weight", "c.bias", "c.weight"]);
    assert!(report.to_string().contains("initialized: c.bias, c.weight, extra.weight"));
    assert_eq!(
        found["b.weight"],
        values(&tensors_in(data().join("model.safetensors"))["b.weight"])
    );
    assert!(found == build(0)?.1 && found["c.weight"] != build(1)?.1["c.weight"]);
    Ok(())
}

#[test]
fn what_was_not_allowed_stays_an_error() -> Result<()> {
    for (allowed, refused) in [("c.", "extra.weight"), ("extra.", "c.weight")] {
        let weights = Reference::files(&VarMap::new())?.allow_new(layer(allowed));
        assert_fails!(rebuild(weights.variables(DType::F32, CPU)), Error::Mismatch { name, .. } if name == refused);
    }
    let (_model, taken) = Mlp::seeded(0)?;
    assert_fails!(
        nn::linear(16, 32, Reference::files(&taken)?.variables(DType::F32, CPU).pp("a")),
        Error::Mismatch { .. }
    );
    let path = data().join("model.safetensors");
    assert_fails!(Pretrained::open(&[&path, &path], &taken), Error::Mismatch { .. });
    assert_fails!(
        Pretrained::open(&[data().join("adapter_config.json")], &taken),
        Error::CorruptFile { .. }
    );
    assert_fails!(Pretrained::open(&[&path; 0], &taken), Error::InvalidArgument { .. });
    Ok(())
}

#[test]
fn a_checkpoint_gives_its_weights_if_it_is_whole() -> Result<()> {
    let ((model, trained), folder) = (Mlp::seeded(0)?, tempfile::tempdir()?);
    let (mut optimizer, path) =
        (optimizer_at(&trained, OptLevel::O2, rate(0.01))?, folder.path().join("run"));
    model.train(&mut optimizer, 0..2)?;
    optimizer.save_checkpoint(&path)?;
    let varmap = VarMap::new();
    let weights = Pretrained::open(&[&path], &varmap)?.allow_new(|name| !name.starts_with("b."));
    rebuild(weights.variables(DType::F32, CPU))?;
    assert_eq!(snapshot(&varmap)["b.weight"], snapshot(&trained)["b.weight"]);
    assert_eq!(weights.report().unused, ["a.bias", "a.weight", "c.bias", "c.weight"]);

    let mut bytes = std::fs::read(&path)?;
    *bytes.iter_mut().nth_back(100).unwrap() ^= 1;
    std::fs::write(&path, bytes)?;
    assert_fails!(Pretrained::open(&[&path], &varmap), Error::CorruptFile { .. });
    Ok(())
}

#[test]
fn an_export_has_what_the_model_did_not_read_and_keeps_a_tie() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, table) = (folder.path().join("model"), normal(0, &[10, 16]));
    let file = [
        ("table.weight", table.clone()),
        ("head.weight", table),
        ("positions", normal(1, &[10, 16]).to_dtype(DType::BF16)?),
        ("mix.weight", normal(2, &[16, 16])),
        ("count", Tensor::new(7i64, CPU)?),
    ];
    candle_core::safetensors::save(&file.clone().into(), &path)?;
    let varmap = VarMap::new();
    let weights = Pretrained::open(&[&path], &varmap)?;
    let vb = weights.variables(DType::F32, CPU);
    let (table, mix) =
        (nn::embedding(10, 16, vb.pp("table"))?, nn::linear_no_bias(16, 16, vb.pp("mix"))?);
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
    optimizer
        .backward_step(&Tensor::new(&[1u32, 2], CPU)?.apply(&table)?.apply(&mix)?.sum_all()?)?;

    drop((table, mix, optimizer));
    weights.export(&path)?;
    let (found, trained) = (tensors_in(&path), snapshot(&varmap));
    for (name, original) in file {
        let expected =
            trained.get(&name.replace("head", "table")).cloned().unwrap_or(values(&original));
        assert_eq!(
            (values(&found[name]), found[name].dtype()),
            (expected, original.dtype()),
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn a_file_shards_an_index_a_folder_and_a_checkpoint_all_load() -> Result<()> {
    let (folder, checkpoint) =
        (super::data().join("../models/llama3"), tempfile::NamedTempFile::new()?);
    let ((_model, expected), index) =
        (crate::decoder::trainable("llama3")?, folder.join("model.safetensors.index.json"));
    optimizer_at(&expected, OptLevel::O0, rate(0.1))?.save_checkpoint(&checkpoint)?;
    let shards = Pretrained::shards(&index)?;
    for paths in [shards.clone(), vec![index], vec![folder], vec![checkpoint.path().to_owned()]] {
        let varmap = VarMap::new();
        let vb = Pretrained::open(&paths, &varmap)?.variables(DType::F32, CPU);
        snapshot(&expected).keys().try_for_each(|name| vb.get_unchecked(name).map(drop))?;
        assert_eq!(snapshot(&varmap), snapshot(&expected));
        if let [path] = &paths[..] {
            varmap.all_vars().iter().try_for_each(|var| var.set(&var.zeros_like()?))?;
            Fp8Model::new(&varmap).load(path)?;
            assert_eq!(snapshot(&varmap), snapshot(&expected));
        }
    }
    let twice = [shards[0].as_path(), checkpoint.path()];
    assert_fails!(Pretrained::open(&twice, &VarMap::new()), Error::Mismatch { .. });
    let second = Pretrained::open(&shards, &expected)?.variables(DType::F32, CPU);
    assert_fails!(second.get_unchecked("model.norm.weight"), Error::Mismatch { .. });
    Ok(())
}

#[test]
fn frozen_weights_are_exported_from_their_file_for_as_long_as_that_is_the_same() -> Result<()> {
    let ((_, original), folder) = (Mlp::seeded(0)?, tempfile::tempdir()?);
    let [base, output] = ["base", "output"].map(|name| folder.path().join(name));
    original.save(&base)?;
    let varmap = VarMap::new();
    let _narrow = Mlp::new(Pretrained::open(&[&base], &varmap)?.variables(DType::BF16, CPU))?;
    Fp8Model::new(&varmap).export_as(&output, DType::F32)?;
    assert_eq!(values(&super::tensors_in(&output)["a.weight"]), snapshot(&original)["a.weight"]);

    let files = Pretrained::open(&[&base], &VarMap::new())?;
    let _model = nn::frozen_as_fp8(|| Ok(Mlp::new(files.constants(DType::F32, CPU)).unwrap()))?;
    std::fs::File::options().write(true).open(&base)?.set_modified(std::time::UNIX_EPOCH)?;
    assert_fails!(files.export(&output), Error::FileChanged { .. });
    Ok(())
}
