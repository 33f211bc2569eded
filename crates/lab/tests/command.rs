//! The command as its users meet it, on the CPU.

mod support;

use std::process::Command;

use serde_json::Value;
use support::{Zeros, assert_prints, new_file, records, undivided};
use undivided::{Device, Error, ErrorKind, Result};
use undivided_lab::{Implementation, Peer, Peers};

#[test]
fn info_and_list_describe_the_machine_and_the_suites() {
    assert_prints("info", 0, &["cpu: ", "scalar", "cuda", "default device"]);
    assert_prints("list --device cpu", 0, &["flux_L64", "forward float32 (1, 576, 8, 64)"]);
    let text = assert_prints("list --device cuda", 0, &["flux_L512", "forward bfloat16 (1, 1536, 24, 128)"]);
    let count = |prefix: &str| text.lines().filter(|line| line.starts_with(&format!("  {prefix}_"))).count();
    assert_eq!(["flux", "hub", "long", "example", "masks", "odd"].map(count), [6, 9, 24, 13, 8, 50]);
    assert_eq!(["models", "models_dw", "random", "random_matmul"].map(count), [95, 36, 200, 100]);
}

#[test]
fn every_workload_verifies() {
    let words = ["scaled down to", "-mask", "-packed", "-deterministic", " passed, 0 failed\n"];
    let text = assert_prints("verify --device cpu", 0, &words);
    assert!(!text.contains("TFLOP/s"));
    for line in undivided("list --device cpu").1.lines().filter(|line| line.starts_with("  ")) {
        let name = line.split_whitespace().next().unwrap();
        assert!(text.contains(&format!("\n{name} ")), "{name} has no row");
    }
    assert_prints("verify models_dw --device cpu --backward --filter sdxl", 0, &["3 passed, 0 failed"]);
    assert_prints(
        "verify masks --device cpu --backward --dtype float16",
        0,
        &["masks_bias+backward+float16", "0 failed"],
    );
}

#[test]
fn backward_leaves_out_what_has_no_such_pass() {
    let words = ["flux_L64+backward", "--backward leaves out 2 workloads", "1 passed"];
    assert_prints("verify decode flux --device cpu --backward --filter L64,b1_k4096", 0, &words);
}

#[test]
fn ptx_takes_attention_of_any_suite() {
    assert_prints("ptx models_gpt2", 0, &["attention_forward"]);
}

#[test]
fn bad_usage_exits_with_2_and_says_what_was_expected() {
    for (arguments, words) in [
        ("", "Usage"),
        ("bench", "SUITE"),
        ("bench flax", "flux"),
        ("bench flux --device gpu", "cuda:N"),
        ("bench flux --device cuda:999", "cuda:999"),
        ("bench flux --filter nothing", "name, got \"nothing\""),
        ("bench flux --dtype int32", "bfloat16"),
        ("bench flux --rounds 0", "--rounds"),
        ("bench flux --peers cudnn", "Python package"),
        ("bench flux --out .", "--out is ."),
        ("ptx nothing", "undivided list"),
        ("ptx --shape 1,2,3", "BATCH,LENGTH,HEADS,DIM"),
        ("ptx --shape 1,0,1,64", "--shape"),
        ("ptx flux_L128 --mask", "window or documents"),
        ("ptx flex_fwd_softcap --causal", "no --causal with a function"),
        ("ptx matmul_square_2048", "an attention workload"),
        ("verify experts gated --backward --device cpu", "no backward pass"),
    ] {
        assert_prints(arguments, 2, &[words]);
    }
}

#[test]
fn bench_appends_whole_records() {
    let path = new_file("appended.jsonl");
    for _ in 0..2 {
        let arguments = ["bench", "flux", "--filter=L64", "--device=cpu", "--rounds=3", "--out"];
        let output = Command::new(env!("CARGO_BIN_EXE_undivided")).args(arguments).arg(&path).output().unwrap();
        assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("TFLOP/s"));
    }
    let [first, second] = &records(&path)[..] else { panic!("each run gives one record") };
    assert_ne!(first["run"], second["run"]);
    let keys = "format ts run impl tags wl env lat_ms host_ms compile_ms peak_bytes ok absmax corr err";
    keys.split(' ').for_each(|key| assert!(first.get(key).is_some(), "{key} is not in {first}"));
    assert_eq!((&first["ok"], &first["wl"]["flops"]), (&true.into(), &(4 * 576 * 576 * 8 * 64).into()));
    let mut times: Vec<f64> = serde_json::from_value(first["lat_ms"]["raw_times"].clone()).unwrap();
    times.sort_by(f64::total_cmp);
    assert_eq!((times.len(), first["lat_ms"]["p50"].as_f64()), (3, Some(times[1])));
    assert!(first["absmax"].as_f64().is_some_and(|error| 0.0 < error && error < 1e-3));
    // Other tests share the cores, so the share of their limit is only roughly known.
    let fraction = first["throughput"].as_f64().unwrap() * 1e12 / first["cores_limit"].as_f64().unwrap();
    assert!((0.02..20.0).contains(&fraction), "{fraction}");
}

/// One peer named "undivided-…" stands for a fault in our own kernels.
struct Faulty;

impl Peers for Faulty {
    fn list(&mut self, _: Device) -> Result<Vec<Peer>> {
        let peer = |name: &str| Peer { name: name.into(), missing: None, on_request: name.starts_with("undivided") };
        Ok(["raises", "zeros", "uninterested", "undivided-zeros"].map(peer).into())
    }

    fn versions(&mut self) -> Result<Vec<(String, String)>> {
        Ok(vec![("torch".into(), "0.1".into())])
    }

    fn prepare(&mut self, name: &str, _: &str) -> Result<Option<Box<dyn Implementation>>> {
        match name {
            "raises" => Err(Error::new(ErrorKind::Device, "planted")),
            "uninterested" => Ok(None),
            _ => Ok(Some(Box::new(Zeros(vec![0.0; 576 * 8 * 64])))),
        }
    }
}

#[test]
fn a_wrong_peer_is_recorded_and_only_our_own_failure_exits_with_1() {
    let path = new_file("faulty.jsonl");
    let bench = ["undivided", "bench", "flux", "--filter=L64", "--device=cpu", "--rounds=1"];
    assert_eq!(undivided_lab::main(bench.into_iter().chain(["--out", path.to_str().unwrap()]), &mut Faulty), 0);
    let [ours, raises, zeros] = &records(&path)[..] else { panic!("three implementations run") };
    assert_eq!([ours, raises, zeros].map(|record| record["ok"].as_bool()), [true, false, false].map(Some));
    assert_eq!((&raises["err"]["msg"], &raises["lat_ms"]), (&"planted".into(), &Value::Null));
    assert!(zeros["corr"]["tensors"]["out"]["failure"].as_str().unwrap().starts_with("out at batch 0, token"));
    assert_eq!(zeros["env"]["torch"], "0.1");
    assert_eq!(undivided_lab::main(bench.into_iter().chain(["--peers=undivided-zeros"]), &mut Faulty), 1);
}
