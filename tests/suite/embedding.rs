use msamp::LeftReason;

use crate::support::*;

struct Tied {
    table: nn::Embedding,
    hidden: nn::Linear,
    head: nn::Linear,
    varmap: VarMap,
}

impl Tied {
    fn new() -> Result<Self> {
        let varmap = VarMap::new();
        let (table, hidden) = (
            nn::embedding(20, 32, seeded(&varmap, 0).pp("table"))?,
            nn::linear(32, 32, seeded(&varmap, 0).pp("hidden"))?,
        );
        Ok(Self { head: nn::Linear::new(table.embeddings().clone(), None), table, hidden, varmap })
    }

    fn loss(&self, fused: bool) -> Result<Tensor> {
        let hidden =
            (self.hidden.forward(&self.table.forward(&Tensor::new(&[3u32, 7, 3, 19], CPU)?)?)?
                * 0.1)?;
        let targets = Tensor::new(&[7u32, 3, 0, 1], CPU)?;
        Ok(match fused {
            true => nn::loss::linear_cross_entropy(&self.head, &hidden, &targets, None)?,
            false => nn::loss::cross_entropy(&self.head.forward(&hidden)?, &targets)?,
        })
    }
}

#[test]
fn a_tied_head_has_one_entry_a_summed_gradient_and_stays_tied() -> Result<()> {
    for fused in [false, true] {
        let (model, twin) = (Tied::new()?, Tied::new()?);
        let (handle, mut optimizer) = initialize(&model.varmap, None, OptLevel::O2)?;
        assert_eq!(
            handle.report().left,
            [("table.weight".to_owned(), LeftReason::TiedToEmbedding)]
        );
        assert_eq!(
            optimizer.variable_names().collect::<Vec<_>>(),
            ["hidden.bias", "hidden.weight", "table.weight"]
        );
        let x = normal(0, &[3, 32]);
        assert_close(&model.head.forward(&x)?, &twin.head.forward(&x)?, 1e-6);

        let grads = msamp::backward(&(model.loss(fused)? * -2.0)?)?;
        let entry = grads.get(model.table.embeddings()).unwrap();
        assert!(entry.elem_count() < 3, "the gradient must be packed");
        let expected = (twin.loss(false)? * -2.0)?.backward()?;
        assert_close(
            &optimizer.gradient("table.weight", &grads)?.unwrap(),
            expected.get(twin.table.embeddings()).unwrap(),
            0.07,
        );
        optimizer.step(&grads)?;
        assert_close(&model.head.weight(), model.table.embeddings(), 0.0);
        assert!(
            model.table.embeddings().dtype() == DType::F32
                && values(model.table.embeddings()) != values(twin.table.embeddings())
        );
    }
    Ok(())
}

#[test]
fn an_untied_table_has_an_exact_sparse_gradient_while_its_optimizer_lives() -> Result<()> {
    for level in PRECISIONS {
        let varmap = VarMap::new();
        let table = nn::embedding(1000, 8, seeded(&varmap, 0))?;
        let ids = Tensor::new(&[[900u32, 2], [900, u32::MAX]], CPU)?;
        let backward =
            || msamp::backward(&(table.forward(&ids)? * normal(1, &[2, 2, 8]))?.sum_all()?);
        let dense = backward()?.get(table.embeddings()).unwrap().clone();

        let mut optimizer =
            optimizer_at(&varmap, level, ParamsFusedAdam { weight_decay: 0.5, ..rate(0.1) })?;
        optimizer.configure(|options| options.lazy_mode = true)?;
        let grads = backward()?;
        assert!(grads.get_ids().all(|&id| grads.get_id(id).unwrap().elem_count() < 100));
        assert_close(&optimizer.gradient("weight", &grads)?.unwrap(), &dense, 0.0);
        let before = values(table.embeddings());
        optimizer.step(&grads)?;
        let after = values(table.embeddings());
        assert_eq!(
            (0..1000).filter(|row| after[row * 8] != before[row * 8]).collect::<Vec<_>>(),
            [2, 900]
        );

        drop(optimizer);
        assert_close(backward()?.get(table.embeddings()).unwrap(), &dense, 0.0);
    }
    Ok(())
}

#[test]
fn a_gradient_through_the_table_itself_adds_to_the_lookups() -> Result<()> {
    let varmap = VarMap::new();
    let table = nn::embedding(3, 2, seeded(&varmap, 0))?;
    let optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.1))?;
    let loss =
        (table.forward(&Tensor::new(&[1u32], CPU)?)?.sum_all()? + table.embeddings().sum_all()?)?;
    assert_near(
        &optimizer.gradient("weight", &loss.backward()?)?.unwrap(),
        &[1.0, 1.0, 2.0, 2.0, 1.0, 1.0],
        0.0,
    );
    assert!(table.forward(&Tensor::new(&[3u32], CPU)?).is_err());
    Ok(())
}

#[test]
fn a_full_precision_tables_gradient_may_enter_a_later_loss_as_a_constant() -> Result<()> {
    let (table, ids) = (variable(0, &[5, 3]), Tensor::new(&[1u32, 4, 1], CPU)?);
    let loss = |table: Tensor| nn::Embedding::new(table, 3).forward(&ids)?.sqr()?.sum_all();
    let first = loss(table.as_tensor().clone())?.backward()?.remove(&table).unwrap();
    let second = loss((table.as_tensor() + &first)?)?.backward()?.remove(&table).unwrap();
    let factors = Tensor::new(&[[0f32], [20.0], [0.0], [0.0], [6.0]], CPU)?;
    assert_close(&second, &table.broadcast_mul(&factors)?, 1e-6);
    Ok(())
}
