//! `--add-tokens`, and the tokens that a model has never learned.

use candle_core::Tensor;
use serde_json::json;

use crate::support::{Place, assert_has, figure, lines, pair};

const TABLE: &str = "model.embed_tokens.weight";

fn rows(tensor: &Tensor) -> Vec<Vec<f32>> {
    tensor.to_dtype(candle_core::DType::F32).unwrap().to_vec2().unwrap()
}

#[test]
fn added_tokens_get_rows_that_train_whole_and_under_lora() {
    for (family, tables) in [("llama", &[TABLE][..]), ("qwen2", &[TABLE, "lm_head.weight"])] {
        let place = Place::with(family);
        place.write("a.jsonl", lines(vec![pair("<ask>", "<yes>7"); 4]));
        let train = |flags: &str| {
            place.train(&format!("--data a.jsonl --add-tokens '<ask>,<yes>' --lr 0.03 {flags}"))
        };
        assert_has(
            &train("--steps 0 --f32"),
            "2 added tokens with the ids [320, 321]; the model has 322",
        );
        let (stored, start) =
            (place.tensors("model/model.safetensors"), place.tensors("out/model.safetensors"));
        assert!(tables.iter().all(|&name| rows(&start[name])[..320] == rows(&stored[name])));

        for flags in ["", "--lora-rank 4"] {
            let printed = train(&format!("--steps 80 --save-every 80 {flags}"));
            assert_eq!(place.run("generate out --prompt <ask>"), "<yes>7\n", "{family} {flags}");
            let scored = place.run("eval out");
            assert_has(&scored, "scored: 3 tokens");
            assert!((figure(&scored, "loss:") - figure(&printed, "loss after:")).abs() < 3e-4);
            place.run("finetune --resume --output out");
            place.run("export out --format f32 --output whole --overwrite");
            assert_eq!(place.json("whole/config.json")["vocab_size"], 322);
            let end = place.tensors("whole/model.safetensors");
            assert!(tables.iter().all(|&name| rows(&end[name])[321] != rows(&start[name])[321]));
        }
        place.run("finetune --adapter out --data a.jsonl --steps 1 --output next");
    }
}

#[test]
fn tokens_that_could_not_be_saved_or_printed_are_refused_and_a_word_is_not_special() {
    let place = Place::new();
    let run = "finetune --model model --steps 0 --add-tokens";
    place.refuses(&format!("{run} München"), "would decode as");
    place.refuses(&format!("{run} ab --lora-rank 2 --lora-targets lm_head"), "--modules-to-save");
    place.train("--steps 0 --add-tokens message");
    assert_eq!(
        place.json("out/tokenizer.json")["added_tokens"].as_array().unwrap().last().unwrap()["special"],
        false
    );
}

#[test]
fn an_added_token_takes_a_spare_row_and_may_end_a_turn() {
    let place = Place::new();
    place.edit("model/config.json", json!({ "vocab_size": 330 }));
    place.edit_tensors("model/model.safetensors", |all| {
        drop(all.insert(TABLE.into(), all[TABLE].pad_with_zeros(0, 0, 10).unwrap()))
    });
    place.write("a.jsonl", lines(vec![pair("a", "b"); 4]));
    let flags =
        "--data a.jsonl --chat-template chatml --add-tokens '<|im_start|>' '<|im_end|>' --steps 0";
    assert_has(&place.train(flags), "the ids [320, 321]; the model has 330");
    assert_eq!(place.json("out/generation_config.json")["eos_token_id"], json!([2, 1, 321]));
    let added = place.json("out/tokenizer.json")["added_tokens"]
        .as_array()
        .unwrap()
        .last()
        .unwrap()
        .clone();
    assert_eq!([&added["content"], &added["special"]], [&json!("<|im_end|>"), &json!(true)]);
    let table = rows(&place.tensors("out/model.safetensors")[TABLE]);
    assert!(table[321] != table[322] && table[322] == [0.0; 16]);
}

#[test]
fn under_lora_a_turns_end_that_looks_like_other_tokens_is_trained() {
    let place = Place::with("qwen2");
    let added: serde_json::Map<_, _> = (320..332)
        .map(|id| (id.to_string(), json!({ "content": format!("<|{id}|>"), "special": true })))
        .collect();
    place.edit("model/tokenizer_config.json", json!({ "added_tokens_decoder": added }));
    place.edit("model/config.json", json!({ "vocab_size": 332 }));
    place.edit_tensors("model/model.safetensors", |all| {
        for name in [TABLE, "lm_head.weight"] {
            let twins = all[name].mean_keepdim(0).unwrap().repeat((12, 1)).unwrap();
            all.insert(name.into(), Tensor::cat(&[&all[name], &twins], 0).unwrap());
        }
        // Or the frozen head could be sure of no token.
        all.insert("model.norm.weight".into(), (&all["model.norm.weight"] * 6.0).unwrap());
    });
    place.write("own.jinja", "{% for m in messages %}{{ m.role }}:{{ m.content }}<|325|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}");
    place.write("a.jsonl", lines(vec![pair("a", "7"); 4]));
    let flags = "--data a.jsonl --lora-rank 4 --lr 0.03";
    assert_has(
        &place.train(&format!("{flags} --steps 100 --chat-template own.jinja")),
        "chose to train the rows of [\"<|325|>\"]",
    );
    let indices = json!({ "model.embed_tokens": [325], "lm_head": [325] });
    assert_eq!(place.json("out/adapter_config.json")["trainable_token_indices"], indices);
    for seed in 0..5 {
        assert_eq!(
            place.run(&format!(
                "generate out --prompt a --temperature 0.7 --seed {seed} --max-tokens 9"
            )),
            "7\n"
        );
    }
    assert!(!place.train(&format!("{flags} --steps 0")).contains("the rows of"));
}
