//! The files of the model to be tuned.

use serde_json::json;

use crate::support::{Place, assert_has, figure, preview};

const TRAIN: &str = "finetune --model model --output out --steps 3 --seq-len 16 --sample-tokens 0";
const WEIGHTS: &str = "model/model.safetensors";
const TABLE: &str = "model.embed_tokens.weight";

#[test]
fn every_family_learns_whole_and_through_adapters() {
    for family in ["qwen3", "mistral", "smollm3", "gemma3"] {
        let place = Place::with(family);
        for flags in ["", "--lora-rank 4 --merge"] {
            let printed = place.train(&format!("--steps 25 --seq-len 32 --lr 0.02 {flags}"));
            let after = figure(&printed, "loss after:");
            assert!(after < figure(&printed, "loss before:") - 0.2, "{family}: {printed}");
            assert!(
                (figure(&place.run("eval out"), "loss:") - after).abs() < 3e-4,
                "{family} {flags}"
            );
        }
    }
}

#[test]
fn weights_that_the_config_does_not_describe_are_refused() {
    let place = Place::new();
    place
        .edit_tensors(WEIGHTS, |all| drop(all.insert("lm_head.weight".into(), all[TABLE].clone())));
    place.run("eval model --data model/config.json --column text=model_type");
    place.edit_tensors(WEIGHTS, |all| {
        drop(all.insert("lm_head.weight".into(), (&all[TABLE] * 2.0).unwrap()))
    });
    place.refuses(TRAIN, "set `tie_word_embeddings` to false");

    let place = Place::new();
    place.edit("model/config.json", json!({ "num_hidden_layers": 1 }));
    for command in [TRAIN, "generate model --prompt a", "export model --format f32 --output out"] {
        place.refuses(command, "model.layers.1.");
    }
    assert!(!place.path("out").exists());
}

#[test]
fn tokens_that_only_the_tokenizers_other_files_name_are_used() {
    let place = Place::new();
    let record = json!({ "text": "a<|tool|>" });
    place.write("model/tokenizer_config.json", "{}");
    place.edit("model/config.json", json!({ "eos_token_id": 0, "vocab_size": 321 }));
    assert_eq!(place.example(record.clone(), ""), "<s>⟦a<|tool|><s>⟧");
    place.write(
        "model/special_tokens_map.json",
        json!({ "eos_token": { "content": "</s>" } }).to_string(),
    );
    assert_eq!(place.example(record, ""), "<s>⟦a<|tool|></s>⟧");

    let tokens = || figure(&place.run(&preview("one.jsonl", "")), "--- example 1:");
    assert!(tokens() > 4.0);
    let added = json!({ "320": { "content": "<|tool|>", "special": true } });
    place.edit("model/tokenizer_config.json", json!({ "added_tokens_decoder": added }));
    assert_eq!(tokens(), 4.0);
}

#[test]
fn a_sentencepiece_file_goes_with_the_model() {
    let place = Place::new();
    place.write("model/tokenizer.model", [1, 2, 255]);
    place.run(TRAIN);
    place.run("export out --format bf16 --output half");
    assert_eq!(place.bytes("half/tokenizer.model"), [1, 2, 255]);
}

#[test]
fn a_run_that_cannot_learn_fails_and_saves_no_model() {
    let place = Place::with("qwen2");
    assert_has(&place.run(TRAIN), "steps: 3 done, 0 of them skipped");
    place.write("a.txt", "7".repeat(200));
    place.write("b.txt", "8".repeat(200));
    // Only the training data reach this row.
    let row = place.json("model/tokenizer.json")["model"]["vocab"]["7"].as_u64().unwrap() as usize;
    place.edit_tensors(WEIGHTS, |all| {
        let nan = (all[TABLE].narrow(0, 0, 1).unwrap() * f64::NAN).unwrap();
        all.insert(TABLE.into(), all[TABLE].slice_assign(&[row..row + 1, 0..16], &nan).unwrap());
    });
    std::fs::remove_dir_all(place.path("out")).unwrap();
    let train = format!("{TRAIN} --overwrite");
    place.refuses(&format!("{train} --data a.txt --eval-data b.txt"), "3 done, 3 of them skipped");
    place.refuses(
        &format!("{train} --data a.txt --eval-data b.txt").replace("steps 3", "steps 999"),
        "20 steps in a row",
    );
    place.refuses(&format!("{train} --data a.txt"), "NaN before training");
    assert!(!place.path("out/model.safetensors").exists());
}

#[test]
fn what_transformers_loads_is_loaded() {
    let place = Place::new();
    let score = |name: &str| {
        figure(
            &place.run(&format!("eval {name} --data model/config.json --column text=model_type")),
            "loss:",
        )
    };
    let expected = score("model");
    place.edit_tensors(WEIGHTS, |all| {
        let table = all.remove(TABLE).unwrap();
        all.insert("lm_head.weight".into(), table);
    });
    place.edit(
        "model/config.json",
        json!({ "architectures": ["FSDPLlamaForCausalLM"], "attention_dropout": 0.1 }),
    );
    assert_eq!(score("model"), expected);
    for flags in ["", "--lora-rank 2 --merge"] {
        assert_has(
            &place.train(&format!("--steps 1 --lr 0 {flags}")),
            "without the config's `attention_dropout`",
        );
        assert!((score("out") - expected).abs() < 1e-3);
        assert_eq!(place.json("out/config.json")["architectures"], json!(["LlamaForCausalLM"]));
    }
}
