//! What the tests of the command share.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use undivided::Result;
use undivided_lab::{Implementation, Runner};

/// The exit status, and all that it printed.
pub fn undivided(arguments: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_undivided")).args(arguments.split_whitespace()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
pub fn assert_prints(arguments: &str, status: i32, words: &[&str]) -> String {
    let (found, text) = undivided(arguments);
    assert_eq!(found, status, "{arguments}:\n{text}");
    words.iter().for_each(|word| assert!(text.contains(word), "{arguments} does not print {word:?}:\n{text}"));
    text
}

pub fn new_file(name: &str) -> PathBuf {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, "").unwrap();
    path
}

pub fn records(path: &PathBuf) -> Vec<Value> {
    std::fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// It answers at once, with zeros.
pub struct Zeros(pub Vec<f32>);

impl Runner for Zeros {
    fn run(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn capture(&mut self, _: usize) -> Result<()> {
        unreachable!("the CPU has no graphs")
    }

    fn replay(&mut self) -> Result<()> {
        unreachable!("the CPU has no graphs")
    }

    fn poison(&mut self) -> Result<()> {
        Ok(())
    }
}

// SAFETY: the tests give it only workloads whose output is no larger.
unsafe impl Implementation for Zeros {
    fn results(&mut self) -> Result<Vec<u64>> {
        Ok(vec![self.0.as_ptr().expose_provenance() as u64])
    }
}
