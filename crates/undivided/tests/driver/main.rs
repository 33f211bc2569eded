//! What `warm_up` and the log of compilations ask of the driver. A stand-in library plays it.
#![cfg(target_os = "linux")]

use std::process::Command;
use std::{env, thread};

use undivided::internal::runtime::{Gpu, Stream};
use undivided::{DType, Device, Tensor, add, warm_up};

const CHILD: &str = "UNDIVIDED_TEST_HAS_STAND_IN";

/// Each step is named, and then the driver says what it gets.
fn steps() {
    let x = Tensor::zeros(DType::F32, &[4, 64], Device::Cuda(0)).unwrap();
    let step = |name: &str| {
        println!("\nstep: {name}");
        add(&x, &x).map(drop)
    };
    warm_up(|| step("warm up")).unwrap();
    step("run").unwrap();
    warm_up(|| thread::scope(|scope| scope.spawn(|| step("another thread")).join().unwrap())).unwrap();
    let stream = Stream::default_of(Gpu::get(0).unwrap());
    let refusal = warm_up(|| stream.capture(|| step("capture"))).map(drop).unwrap_err();
    assert!(refusal.to_string().contains("expected no graph capture within warm_up"), "{refusal}");
    std::panic::catch_unwind(|| warm_up(|| panic!("on purpose"))).unwrap_err();
    step("after a panic").unwrap();
}

#[test]
fn warming_up_compiles_and_launches_nothing() {
    if env::var_os(CHILD).is_some() {
        return steps();
    }
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver/stand_in.rs");
    let library = folder.path().join("libcuda.so.1");
    let built = Command::new("rustc").args([source, "--crate-type", "cdylib", "-o"]).arg(library).status();
    assert!(built.unwrap().success());

    for (log, lines) in [("1", 1), ("0", 0)] {
        let mut child = Command::new(env::current_exe().unwrap());
        child.arg("--nocapture").env("LD_LIBRARY_PATH", folder.path()).env_remove("UNDIVIDED_PATH");
        let output = child.envs([(CHILD, "1"), ("UNDIVIDED_LOG_COMPILES", log)]).output().unwrap();
        let [said, logged] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{said}{logged}");
        let events = said.lines().skip_while(|line| !line.starts_with("step: "));
        let events: Vec<_> =
            events.filter_map(|it| it.strip_prefix("step: ").or(it.strip_prefix("driver: "))).collect();
        let expected =
            "warm up, fill, compile, run, launch, another thread, launch, capture, fill, after a panic, launch";
        assert_eq!(events.join(", "), expected);
        let is_named = |line: &&str| line.starts_with("undivided: compiled ") && line.contains(" ms: Rowwise(Config {");
        assert_eq!(logged.lines().filter(is_named).count(), lines, "{logged}");
    }
}
