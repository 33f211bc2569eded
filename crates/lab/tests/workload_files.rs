//! Users' own workloads, from TOML.

use std::ffi::OsStr;
use std::process::Command;

use proptest::prelude::*;
use tempfile::TempDir;
use undivided_lab::NoPeers;

const EXAMPLE: &str = include_str!("../../../examples/workloads.toml");
const SMALL: &str = "[[workload]]\nname = \"a\"\nheads = 2\nhead_dim = 16\nseq_len = 9\n";

/// The exit status, and all that it printed.
fn run(arguments: &str, text: impl AsRef<[u8]>) -> (i32, String) {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("mine.toml"), text).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_undivided"));
    let output =
        command.args(arguments.split(' ')).args(["mine.toml", "--device=cpu"]).current_dir(&folder).output().unwrap();
    let records = std::fs::read(folder.path().join("out.jsonl")).unwrap_or_default();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr, records].concat()).unwrap())
}

#[test]
fn the_example_is_timed_and_recorded() {
    let (status, text) = run("bench --rounds=1 --out=out.jsonl", EXAMPLE);
    assert!(status == 0 && text.contains("5 passed, 0 failed"), "{text}");
    for words in [r#""name":"prefill_seq_len=512""#, r#""suite":"mine""#, r#""kv_heads":2"#, r#""op":"matmul""#] {
        assert!(text.contains(words), "{words} is not in {text}");
    }
}

#[test]
fn every_option_of_attention_verifies() {
    let options = [
        "window = 0",
        "window = 3\ncausal = true",
        "document = 4\ncausal = true",
        "bias = true\ncausal = true",
        "kv_len = 4\ncausal = true",
        "layout = 'BHSD'\nkv_heads = 1\nvalue_dim = 8\nbatch = 3",
        "deterministic = true\ninputs = 'spiky'\nseed = 7",
    ];
    let workload =
        |(at, option)| SMALL.replace("\"a\"", &format!("'{at}'")) + option + "\nsweep.pass = ['forward', 'backward']\n";
    let (status, text) = run("verify", options.into_iter().enumerate().map(workload).collect::<String>());
    assert!(status == 0 && text.contains("16 passed, 0 failed"), "{text}");
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let clean = format!("{SMALL}dtype = \"float16\"\n");
    let wanted = run("verify", &clean);
    assert_ne!(wanted, run("verify", SMALL));
    for text in [
        format!("\u{FEFF}\n{}", clean.replace('\n', "\r\n\r\n")),
        clean.replace("float16", "Float16"),
        clean.replace("float16", "FP16"),
    ] {
        assert_eq!(run("verify", text), wanted);
    }
    let utf16: Vec<_> = format!("\u{FEFF}{clean}").encode_utf16().flat_map(u16::to_be_bytes).collect();
    assert_eq!(run("verify", utf16), wanted);
}

#[test]
fn a_fault_is_named_with_its_line() {
    let added = |line: &str| format!("{SMALL}{line}\n");
    for (text, words) in [
        (String::new(), "expected a [[workload]] table in mine.toml"),
        (SMALL.replace("[[workload]]", "[workload]"), "line 1: expected [[workload]] tables, got workload"),
        (SMALL.replace("heads = 2\n", ""), "line 1: expected the key heads"),
        (SMALL.replace('9', "0"), "line 5: expected seq_len to be an integer from 1 to 2147483647, got 0"),
        (SMALL.replace('9', "9.5"), "line 5: expected seq_len to be an integer from 1 to 2147483647, got 9.5"),
        (SMALL.replace('9', "100000000"), "line 1: expected at most 67108864 tokens in all, got 100000000"),
        (SMALL.repeat(2), "line 7: expected name to be unique, got \"a\""),
        (added("causal"), "line 6: "),
        (added("casual = true"), "line 6: unknown key casual; expected one of "),
        (added("causal = 'yes'"), "line 6: expected causal to be true or false, got \"yes\""),
        (added("dtype = 'int8'"), "line 6: expected dtype to be \"bfloat16\" or"),
        (added("op = 'conv'"), "line 6: expected op to be \"attention\" or"),
        (added("kv_heads = 3"), "line 3: expected heads to be a multiple of kv_heads, 3, got 2"),
        (added("sweep.batch = []"), "sweep.batch to be a non-empty list, got []"),
        (added("sweep.heads = [1]"), "heads either alone or in sweep"),
        (added(&format!("sweep = {{ batch = {0:?}, seed = {0:?} }}", [1; 101])), "at most 10000 workloads"),
        (added(&format!("batch = {}", "[".repeat(100_000))), "line 6: "),
        ("#".repeat(2 << 20), "at most 1 MiB"),
    ] {
        let (status, printed) = run("verify", text);
        assert!(status == 2 && printed.contains(words), "{words} is not in {printed}");
    }
    let (status, text) = run("verify", SMALL.replace("heads = 2", "heads = 200000000") + "batch = 10000");
    assert!(status == 1 && text.contains("did not fit in memory"), "{text}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn any_damage_is_read_without_a_panic(
        lines in prop::collection::vec((
            any::<prop::sample::Index>(),
            "op|seed|batch|seq_len|kv_len|heads|head_dim|value_dim|window|document|lengths|kv_lengths|rows|inner|sweep|sweep\\.batch",
            "0|1|-1|3|2147483647|99999999999999999999|nan|1979-05-27|\\[1, 2147483647\\]|\\[\\[\\]\\]|\\{\\}|'add'|'softmax'",
        ), 0..4),
        bytes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..2),
    ) {
        let mut text: Vec<_> = EXAMPLE.lines().map(String::from).collect();
        lines.into_iter().for_each(|(at, key, value)| *at.get_mut(&mut text) = format!("{key} = {value}"));
        let (folder, mut text) = (TempDir::new().unwrap(), text.join("\n").into_bytes());
        bytes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut text) = byte);
        let path = folder.path().join("fuzz.toml");
        std::fs::write(&path, text).unwrap();
        // The filter keeps none, so all are read and none runs.
        let arguments = ["undivided", "verify", "--device=cpu", "--filter=none of them"].map(OsStr::new);
        prop_assert_eq!(undivided_lab::main(arguments.into_iter().chain([path.as_os_str()]), &mut NoPeers), 2);
    }
}
