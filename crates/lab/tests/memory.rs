//! Large inputs under a cap on memory: they stream or are refused, and never abort the command.

#![cfg(target_os = "linux")]

use std::fs;
use std::process::Command;

use tempfile::TempDir;

/// Runs the command on a file with this text, in an address space of 1 GB.
#[track_caller]
fn assert_capped(arguments: &str, (name, text): (&str, &str), status: i32, words: &str) {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), text).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit -v 1048576 && exec \"$0\" {arguments}"), env!("CARGO_BIN_EXE_undivided")]);
    // Each thread reserves address space.
    let output = command.env("RAYON_NUM_THREADS", "2").current_dir(folder.path()).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.code() == Some(status) && printed.contains(words), "{}: {printed:.2000}", output.status);
}

fn records(entries: usize) -> String {
    let line = |at| {
        format!("{{\"impl\":\"a\",\"wl\":{{\"name\":\"w{}\"}},\"ok\":true,\"lat_ms\":{{\"p50\":1}}}}\n", at % entries)
    };
    (0..950_000).map(line).collect()
}

#[test]
fn on_a_large_file_records_stream_or_are_refused() {
    assert_capped("compare a.jsonl a.jsonl", ("a.jsonl", &records(100)), 0, "100 inconclusive");
    let distinct = records(usize::MAX);
    for arguments in ["compare a.jsonl a.jsonl", "report a.jsonl --out a.html"] {
        assert_capped(arguments, ("a.jsonl", &distinct), 2, "split the file");
    }
}

#[test]
fn a_million_sequences_are_refused() {
    let decode = "[[workload]]\nname = 'a'\nop = 'decode'\nbatch = 1000000\nkv_len = 16\nheads = 1\nhead_dim = 8\n";
    assert_capped("verify a.toml --device cpu", ("a.toml", decode), 1, "1 did not fit in memory");
    let swept = format!("{decode}sweep = {{ seed = {:?} }}", Vec::from_iter(0..200));
    assert_capped("verify a.toml --device cpu", ("a.toml", &swept), 2, "split the file");
}
