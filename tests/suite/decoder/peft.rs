//! The adapters that PEFT wrote for `scripts/peft_reference.py`, with its logits and gradients.

use candle_core::safetensors::load;
use msamp::models::DecoderWeights;

use super::*;

struct Case {
    folder: PathBuf,
    model: String,
    results: HashMap<String, Tensor>,
}

fn cases() -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for entry in fs::read_dir(tiny("../peft"))? {
        let folder = entry?.path();
        let config: Value = serde_json::from_slice(&fs::read(folder.join("adapter_config.json"))?)?;
        let model = config["base_model_name_or_path"].as_str().unwrap().to_owned();
        cases.push(Case {
            results: load(folder.join("reference.safetensors"), CPU)?,
            folder,
            model,
        });
    }
    assert_eq!(cases.len(), 11);
    Ok(cases)
}

fn ids() -> Tensor {
    Tensor::new(&[[5u32, 3, 200, 3, 41, 7]], CPU).unwrap()
}

impl Case {
    fn bases(&self) -> Result<[Decoder; 2]> {
        Ok([constant(&self.model)?, trainable(&self.model)?.0])
    }

    #[track_caller]
    fn assert_has(&self, key: &str, found: &Tensor) {
        let error = distance(&values(found), &values(&self.results[key]));
        assert!(error < 2e-5, "{key} of {} is off by {error}", self.folder.display());
    }
}

#[test]
fn each_has_pefts_logits_and_gradients_and_is_saved_again() -> Result<()> {
    for case in cases()? {
        for model in case.bases()? {
            let original = values(&model.logits(&ids())?);
            let adapters = Adapters::load(&model, &case.folder)?;
            case.assert_has("logits", &model.logits(&ids())?);
            let has_other_base = case.folder.ends_with("other-base");
            assert_eq!(
                values(&nn::without_adapters(|| model.logits(&ids()))?) != original,
                has_other_base
            );

            let optimizer = optimizer_at(adapters.varmap(), OptLevel::O0, rate(0.1))?;
            let grads = model.loss(&ids().narrow(1, 0, 5)?, &ids().narrow(1, 1, 5)?)?.backward()?;
            let frozen = optimizer.frozen_names();
            let trained: Vec<_> =
                optimizer.variable_names().filter(|name| !frozen.contains(name)).collect();
            // PEFT lists a tied table under its head's name too.
            assert_eq!(
                trained.len() + usize::from(case.folder.ends_with("tied-table")),
                case.results.len() - 1
            );
            for name in trained {
                let key =
                    format!("base_model.model.{}", name.trim_start_matches("base_model.model."));
                case.assert_has(&key, &optimizer.gradient(name, &grads)?.unwrap());
            }

            let folder = tempfile::tempdir()?;
            adapters.save(&folder, None)?;
            let [ours, theirs] = [folder.path(), &case.folder]
                .map(|folder| load(folder.join("adapter_model.safetensors"), CPU).unwrap());
            assert!(ours.iter().all(|(key, tensor)| values(tensor) == values(&theirs[key])));
            let again = constant(&case.model)?;
            Adapters::load(&again, &folder)?;
            case.assert_has("logits", &again.logits(&ids())?);
        }
    }
    Ok(())
}

#[test]
fn each_is_exported_with_pefts_logits_and_merged_where_the_weights_can_hold_it() -> Result<()> {
    let mut merged = Vec::new();
    for case in cases()? {
        let (on_disk, (model, varmap)) =
            (DecoderWeights::load(tiny(&case.model))?, trainable(&case.model)?);
        Adapters::load(&on_disk, &case.folder)?;
        let mut adapters = Adapters::load(&varmap, &case.folder)?;
        case.assert_has("logits", &on_disk.to_decoder(DType::F32, CPU)?.logits(&ids())?);

        let folder = tempfile::tempdir()?;
        let exported =
            || anyhow::Ok(Decoder::load(&folder, None, DType::F32, CPU)?.logits(&ids())?);
        model.export(&folder, ExportFormat::F32)?;
        case.assert_has("logits", &exported()?);
        adapters.export_merged(folder.path().join("model.safetensors"))?;
        case.assert_has("logits", &exported()?);

        match adapters.merge() {
            Ok(()) => merged.push(case.folder.file_name().unwrap().to_owned()),
            refused => assert_fails!(refused, Error::Mismatch { .. }),
        }
        case.assert_has("logits", &model.logits(&ids())?);
    }
    merged.sort();
    assert_eq!(merged, ["dora", "modules", "patterns", "tied-table", "tokens"]);
    Ok(())
}
