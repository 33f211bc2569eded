//! `verify --task`, `sweep` and `size` as their users meet them, on the CPU.

mod support;

use serde_json::json;
use support::{assert_prints, new_file, records};
use undivided::{Device, Result};
use undivided_lab::{Implementation, Peer, Peers};

const TASKS: [&str; 5] = ["vector_add", "row_softmax", "online_softmax", "matmul", "attention"];

#[test]
fn each_task_verifies_alone() {
    for task in TASKS {
        assert_prints(&format!("verify --task {task} --device cpu"), 0, &[&format!("\n{task} "), "1 passed, 0 failed"]);
    }
}

/// It stands for a fault in our own kernels.
struct Wrong;

impl Peers for Wrong {
    fn list(&mut self, _: Device) -> Result<Vec<Peer>> {
        Ok(vec![Peer { name: "undivided-zeros".into(), missing: None, on_request: false }])
    }

    fn prepare(&mut self, _: &str, _: &str) -> Result<Option<Box<dyn Implementation>>> {
        Ok(Some(Box::new(support::Zeros(vec![0.0; 1 << 16]))))
    }
}

#[test]
fn a_mismatch_exits_with_1() {
    let tasks = TASKS.map(|task| format!("bench basics --filter {task}"));
    let sweeps = ["sweep mm --rows 8 --inner 8 --columns 8", "sweep layer --hidden 8 --heads 1 --seq 4"];
    for arguments in tasks.iter().map(String::as_str).chain(sweeps) {
        let arguments = format!("undivided {arguments} --device cpu --rounds 1");
        assert_eq!(undivided_lab::main(arguments.split(' '), &mut Wrong), 1, "{arguments}");
    }
}

#[test]
fn a_sweep_records_every_point_and_passes_those_that_do_not_fit() {
    let path = new_file("sweep.jsonl");
    let sizes = "--batch 3 --rows 268435456,5 --inner 4096 --columns 16:64:x4 --device cpu --rounds 1";
    let words = ["bmm_3x5x4096x64", "2 passed, 0 failed, 2 did not fit in memory"];
    assert_prints(&format!("sweep bmm {sizes} --out {}", path.display()), 0, &words);
    let [too_large, _, first, second] = &records(&path)[..] else { panic!("each point has a record") };
    assert_eq!((&too_large["ok"], &too_large["err"]["type"]), (&false.into(), &"OutOfMemory".into()));
    assert_eq!([first, second].map(|record| record["wl"]["columns"].as_u64()), [Some(16), Some(64)]);
    let teraflops = (2 * 3 * 5 * 4096 * 64) as f64 / second["lat_ms"]["p50"].as_f64().unwrap() / 1e9;
    assert!((second["throughput"].as_f64().unwrap() / teraflops - 1.0).abs() < 1e-9);
    assert!(second["ok"] == true && second["kernel"].as_str().unwrap().starts_with("matmul_"));
    let largest = "--batch 268435456 --rows 268435456 --inner 268435456 --columns 268435456 --device cpu";
    assert_prints(&format!("sweep bmm {largest}"), 0, &["1 did not fit"]);
}

#[test]
fn a_layer_runs_each_block_once_and_sums_them() {
    let run = "sweep layer --hidden 64 --batch 1 --seq 32 --device cpu --rounds 1";
    let words =
        ["1 combinations are not valid layers", "attention_score_2x32x32x32", "logit_block_32x64x99", "9 passed"];
    let text = assert_prints(&format!("{run} --heads 2:4:1 --vocab 99"), 0, &words);
    assert_eq!(text.lines().filter(|line| line.trim_start().starts_with("64 ")).count(), 2, "{text}");
    assert_prints(&format!("{run} --heads 4 --kv-heads 2 --tp 2 --blocks attention"), 0, &["h2on1_d16", "1 passed"]);
}

#[test]
fn size_predicts_without_a_gpu_and_says_so() {
    let path = new_file("gpt2.json");
    let config = json!({"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257});
    let words = ["123.5 M parameters", "4 × 1024 tokens", "not measured", "50257 elements are misaligned", "50304"];
    let (arguments, text) = (format!("size {} --device cpu", path.display()), format!("\u{feff}{config:#}"));
    let mut outputs = [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()]
        .map(|bytes| {
            std::fs::write(&path, bytes).unwrap();
            assert_prints(&arguments, 0, &words)
        })
        .to_vec();
    let flags = "--hidden 768 --heads 12 --vocab 50257 --layers 12 --seq 1024 --tied";
    outputs.push(assert_prints(&format!("size {flags} --device cpu"), 0, &[]));
    assert!(outputs.iter().all(|output| *output == outputs[0]), "{outputs:#?}");
}

#[test]
fn bad_sizes_exit_with_2_and_name_the_cause() {
    for (arguments, words) in [
        ("verify --task softmax", "online_softmax"),
        ("verify flux --task matmul", "no other suite"),
        ("sweep mm --rows 8 --inner 8", "--columns"),
        ("sweep mm --rows 8:1:1 --inner 8 --columns 8", "a rising range"),
        ("sweep mm --rows 1:999:1 --inner 1:999:1 --columns 8", "got 999 × 999"),
        ("sweep layer --hidden 100 --heads 3", "divide the hidden size 100, or --head-dim, got 3"),
        ("sweep layer --hidden 64 --heads 2 --blocks mlp_h_to_4h,logit_block", "--vocab"),
        ("size", "CONFIG"),
        ("size no/such/config.json", "no/such/config.json cannot be read"),
        ("size Cargo.toml", "Cargo.toml: expected a JSON object"),
        ("size --hidden 64 --heads 2", "--vocab is missing"),
        ("size --hidden 64 --heads 4 --vocab 9 --tp 3", "divide the 4 heads, got 3"),
        ("size --hidden 64 --heads 4 --vocab 9 --kv-heads 3", "a multiple of the 3 KV heads, got 4"),
        ("size --hidden 64 --heads 4 --vocab 9 --peers none", "--measure"),
    ] {
        assert_prints(&format!("{arguments} --device cpu"), 2, &[words]);
    }
}
