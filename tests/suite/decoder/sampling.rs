use super::*;

const PROMPT: [u32; 3] = [5, 6, 7];

/// How often each token comes first, over 3,000 seeds.
fn frequencies(model: &Decoder, generation: &Generation) -> Result<Vec<f64>> {
    let (mut shares, mut cache) = (vec![0.0; VOCAB_SIZE as usize], Cache::new());
    for seed in 0..3000 {
        let generation = generation.clone().seed(seed);
        let token = model.stream(&PROMPT, &generation, &mut cache)?.next().unwrap()?;
        shares[token as usize] += 1.0 / 3000.0;
    }
    Ok(shares)
}

#[test]
fn tokens_are_drawn_with_their_probabilities_among_those_that_are_kept() -> Result<()> {
    let model = constant("llama")?;
    let logits = model.next_logits(&Tensor::new(&[PROMPT], CPU)?, &mut Cache::new())?;
    let probabilities = values(&nn::ops::softmax_last_dim(&(logits / 0.5)?)?);
    let mut order: Vec<_> = (0..probabilities.len()).collect();
    order.sort_by(|&a, &b| probabilities[b].total_cmp(&probabilities[a]));
    let mass = |count: usize| order[..count].iter().map(|&token| probabilities[token]).sum::<f64>();
    let nucleus = (1..).find(|&count| mass(count) >= 0.5).unwrap();
    assert!(nucleus > 1);

    let warm = Generation::new(1).temperature(0.5);
    let between_4_and_5 =
        (probabilities[order[3]] + probabilities[order[4]]) / 2.0 / probabilities[order[0]];
    let cases = [
        (warm.clone(), order.len()),
        (warm.clone().top_k(3), 3),
        (warm.clone().min_p(between_4_and_5), 4),
        (warm.top_p(0.5), nucleus),
    ];
    for (generation, kept) in cases {
        let shares = frequencies(&model, &generation)?;
        for (place, &token) in order.iter().enumerate() {
            let expected = if place < kept { probabilities[token] / mass(kept) } else { 0.0 };
            let allowed = 5.0 * (expected / 3000.0).sqrt() + if place < kept { 1e-3 } else { 0.0 };
            assert!((shares[token] - expected).abs() <= allowed, "token {token} of {kept}");
        }
    }
    Ok(())
}

#[test]
fn a_cache_from_another_prompt_changes_no_token() -> Result<()> {
    let (model, mut cache) = (constant("gemma3")?, Cache::new());
    let generation = Generation::new(6).temperature(1.0).seed(3);
    let longer = [&PROMPT[..], &model.generate(&PROMPT, &generation)?, &[9]].concat();
    for prompt in [&PROMPT[..], &longer, &PROMPT, &[5, 8, 8, 8], &[1]] {
        let found: msamp::Result<Vec<_>> = model.stream(prompt, &generation, &mut cache)?.collect();
        assert_eq!(found?, model.generate(prompt, &generation)?);
    }
    assert_ne!(
        model.generate(&PROMPT, &generation)?,
        model.generate(&PROMPT, &generation.seed(4))?
    );
    Ok(())
}

#[test]
fn settings_that_mean_nothing_are_refused() -> Result<()> {
    let (model, any) = (constant("llama")?, || Generation::new(1));
    let cases = [
        any().temperature(-1.0),
        any().temperature(f64::NAN),
        any().top_k(0),
        any().top_p(0.0),
        any().top_p(1.5),
        any().repetition_penalty(0.0),
        any().min_p(1.5),
        any().ban([vec![]]),
        any().ban_first(0..VOCAB_SIZE),
    ];
    for generation in cases {
        assert_fails!(model.generate(&PROMPT, &generation), Error::InvalidArgument { .. });
    }
    Ok(())
}
