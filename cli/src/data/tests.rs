use anyhow::Result;
use serde_json::json;

use super::load::BUILT_IN;
use super::store::{Builder, unmarked};
use super::*;
use crate::finetune::tests::{references, tiny};
use crate::hub::ModelFiles;
use crate::model::Model;
use crate::text::Text;
use msamp::models::IGNORE_INDEX;

fn encoder(files: ModelFiles) -> Result<Encoder> {
    let flags = DataFlags {
        data: Vec::new(),
        subset: None,
        split: None,
        data_revision: None,
        column: Vec::new(),
        chat_template: None,
        skip_bad_records: false,
        seq_len: None,
    };
    Encoder::new(
        &Model::new(files, None)?,
        &flags,
        crate::format::Format::today(),
        Purpose::Answers,
    )
}

fn document(encoder: &Encoder, text: &str) -> Result<Vec<u32>> {
    let (file, mut ids) =
        (Text::new(std::io::Cursor::new(text.to_owned())), encoder.vocabulary.opening.clone());
    pieces::document(&encoder.vocabulary, file, |more| {
        ids.extend(more);
        Ok(())
    })?;
    Ok(ids)
}

#[test]
fn token_ids_equal_those_of_transformers() -> Result<()> {
    for (files, reference) in references()? {
        let (encoder, record) = (encoder(files)?, tempfile::NamedTempFile::new()?);
        assert_eq!(json!(document(&encoder, &BUILT_IN[..2000])?), reference["document"]);
        std::fs::write(&record, reference["record"].as_str().unwrap())?;
        let choice = crate::hub::Choice { subset: None, split: None, usual_splits: &[] };
        let selection =
            encoder.select(&[record.path().to_owned()], &[], &choice, &mut Commits::new())?;
        let chat = encoder.load(&selection, "data", 1)?.examples.example(0)?;
        assert_eq!(json!(Vec::from_iter(unmarked(&chat))), reference["chat"]);
    }
    Ok(())
}

#[test]
fn text_in_pieces_has_the_tokens_of_the_whole() -> Result<()> {
    let encoder = encoder(ModelFiles::open(&tiny("llama"))?)?;
    for part in [BUILT_IN, "灯台の光、", "the  lamp\n\n\n  was lit 🦀"] {
        let text = part.repeat(150_000 / part.len());
        let whole =
            encoder.vocabulary.tokenizer.encode(format!("{}\n", text.trim_end()), true).unwrap();
        assert!(document(&encoder, &format!("\r\n \r\n{text}\n\n"))? == whole.get_ids());
    }
    Ok(())
}

#[test]
fn a_batch_shifts_packs_and_masks() -> Result<()> {
    let mut builder = Builder::new(9);
    builder.push(&[5 | UNSCORED, 6 | UNSCORED, 7, 8], Kind::Good, false)?;
    builder.push(&[1, 2], Kind::Good, false)?;
    assert!(builder.push(&[1, 9], Kind::Good, false).is_err());
    let Batch { packed, scored } = builder.finish(false)?.batch(&[1, 0])?;
    assert_eq!(packed.ids.to_vec2::<u32>()?, [[1, 5, 6, 7]]);
    assert_eq!(packed.targets.to_vec2::<i64>()?, [[2, IGNORE_INDEX, 7, 8]]);
    assert_eq!((packed.lengths, scored), (vec![1, 3], 3));
    Ok(())
}

#[test]
fn examples_on_disk_come_back_and_a_record_stays_on_one_side_of_the_split() -> Result<()> {
    let mut builder = Builder::new(1000);
    for index in 0..1000 {
        builder.push(&[index / 2; 5000], Kind::Good, index % 2 == 1)?;
    }
    let mut training = builder.finish(false)?;
    let held_out = training.split(false);
    assert_eq!((training.len(), held_out.len()), (936, 64));
    for index in (0..64).step_by(2) {
        assert_eq!(held_out.example(index)?, held_out.example(index + 1)?);
    }
    assert_ne!(held_out.example(0)?, held_out.example(63)?);
    Ok(())
}

#[test]
fn each_epoch_is_a_new_order_of_all_examples() {
    let order = || Order::new(21, 4, 1, crate::format::Format::today());
    let mut running = order();
    let [mut first, second] =
        [0..6, 6..12].map(|steps| steps.flat_map(|done| running.step(done)).collect::<Vec<_>>());
    assert!(first != second && order().step(7) == second[4..8]);
    assert_eq!([1.0, 2.0, 2.5].map(|epochs| running.steps_in(epochs)), [6, 12, 15]);
    first.sort();
    assert_eq!(first, Vec::from_iter(0..21));
}
