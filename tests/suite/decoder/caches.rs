//! `next_logits` and generation beside training: precision, old caches and padding.

use super::*;

fn uncached(model: &Decoder, ids: &Tensor) -> Result<Tensor> {
    Ok(nn::full_precision(|| model.logits(ids))?.get_on_dim(1, ids.dim(1)? - 1)?)
}

#[test]
fn generation_after_initialize_is_that_of_the_exported_model() -> Result<()> {
    for recipe in [Recipe::PerTensor, Recipe::Int8] {
        let ((model, varmap), folder) = (trainable("llama3")?, tempfile::tempdir()?);
        let config = Config::new(OptLevel::O2).recipe(recipe);
        train(&model, &mut initialize_with(&varmap, None, config)?.1, 2)?;
        model.export(&folder, ExportFormat::F32)?;
        let (exported, ids) = (Decoder::load(&folder, None, DType::F32, CPU)?, text(9)?);
        assert_close(
            &model.next_logits(&ids, &mut Cache::new())?,
            &uncached(&exported, &ids)?,
            1e-5,
        );
        let generation = Generation::new(30);
        assert_eq!(model.generate(&[5, 6], &generation)?, exported.generate(&[5, 6], &generation)?);
    }
    Ok(())
}

#[test]
fn a_cache_follows_steps_writes_and_adapters() -> Result<()> {
    let (model, varmap) = trainable("llama")?;
    let (ids, mut cache) = (text(12)?, Cache::new());
    let mut seen = 0;
    let mut check = |model: &Decoder| -> Result<()> {
        let logits = model.next_logits(&ids.narrow(1, seen, 2)?, &mut cache)?;
        seen += 2;
        assert_close(&logits, &uncached(model, &ids.narrow(1, 0, seen)?)?, 1e-5);
        Ok(())
    };
    check(&model)?;
    nn::AdamW::new_lr(varmap.all_vars(), 0.01)?.backward_step(&text_loss(&model)?)?;
    check(&model)?;
    msamp::Adapters::attach(&varmap, Lora::new(2, 4.0), |_| true)?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.05))?;
    check(&model)?;
    train(&model, &mut optimizer, 2)?;
    check(&model)?;
    nn::without_adapters(|| check(&model))?;
    check(&model)?;

    let (prompt, generation, mut kept) = ([5, 6, 7, 8], Generation::new(12), Cache::new());
    for _ in 0..2 {
        let streamed =
            model.stream(&prompt, &generation, &mut kept)?.collect::<Result<Vec<_>, _>>()?;
        assert_eq!(streamed, model.generate(&prompt, &generation)?);
        train(&model, &mut optimizer, 3)?;
    }
    Ok(())
}

#[test]
fn each_row_of_a_padded_batch_has_its_own_logits_and_goes_on_from_its_end() -> Result<()> {
    for name in ["llama", "mistral", "gemma3"] {
        let (model, mut cache) = (constant(name)?, Cache::new());
        let (ids, mut rows) = (text(21)?.reshape((3, 14))?, vec![Vec::new(); 3]);
        for (start, lengths) in [(0, [2, 2, 2]), (2, [9, 4, 4]), (11, [1, 1, 1]), (12, [1, 2, 1])] {
            let part = ids.narrow(1, start, *lengths.iter().max().unwrap())?;
            let logits = match lengths {
                [1, 1, 1] => model.next_logits(&part, &mut cache)?,
                _ => model.next_logits_padded(&part, &lengths, &mut cache)?,
            };
            for (index, row) in rows.iter_mut().enumerate() {
                row.extend_from_slice(&part.get(index)?.to_vec1::<u32>()?[..lengths[index]]);
                let alone = uncached(&model, &Tensor::new(&row[..], CPU)?.unsqueeze(0)?)?;
                assert_close(&logits.narrow(0, index, 1)?, &alone, 1e-5);
            }
        }
        for lengths in [&[1, 1][..], &[1, 0, 1], &[1, 15, 1]] {
            assert_fails!(
                model.next_logits_padded(&ids, lengths, &mut cache),
                Error::InvalidArgument { .. }
            );
        }
    }
    Ok(())
}

#[test]
fn draws_differ_unless_a_seed_is_given() -> Result<()> {
    let (model, sampling) = (constant("llama")?, Generation::new(16).temperature(1.0));
    let distinct = |generation: &Generation| -> Result<usize> {
        let draws = (0..8).map(|_| model.generate(&[5, 6], generation));
        Ok(draws.collect::<Result<std::collections::HashSet<_>, _>>()?.len())
    };
    assert_eq!((distinct(&sampling)?, distinct(&sampling.clone().seed(3))?), (8, 1));
    Ok(())
}
