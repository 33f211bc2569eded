//! What a user is told about a driver that cannot be used. A stand-in library plays the driver.
#![cfg(target_os = "linux")]

use std::process::Command;

const STAND_IN: &str = r#"
    fn setting(name: &str) -> i32 {
        std::env::var(name).unwrap().parse().unwrap()
    }
    #[no_mangle]
    unsafe extern "C" fn cuDriverGetVersion(version: *mut i32) -> i32 {
        *version = setting("VERSION");
        0
    }
    #[no_mangle]
    extern "C" fn cuInit(_: u32) -> i32 {
        setting("STATUS")
    }
    #[no_mangle]
    extern "C" fn cuGetErrorString(_: i32, _: *mut *const u8) -> i32 {
        1
    }
"#;

#[test]
fn an_unusable_driver_says_what_to_do_and_leaves_the_cpu() {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("cuda.rs"), folder.path().join("libcuda.so.1"));
    std::fs::write(&source, STAND_IN).unwrap();
    let built = Command::new("rustc").args(["--crate-type", "cdylib", "-o"]).args([&library, &source]).status();
    assert!(built.unwrap().success());
    // A toolkit's stub, which must not be taken for the driver.
    std::fs::write(&source, STAND_IN.replace("setting(\"STATUS\")", "34")).unwrap();
    let stub = folder.path().join("libcuda.so");
    let built = Command::new("rustc").args(["--crate-type", "cdylib", "-o"]).args([&stub, &source]).status();
    assert!(built.unwrap().success());

    for (version, status, words) in [
        ("12020", "0", "got 12.2; install NVIDIA driver 550"),
        ("12080", "34", "install NVIDIA driver 550"),
        ("12080", "100", "CUDA_VISIBLE_DEVICES"),
        ("12080", "803", "reboot"),
    ] {
        let undivided = |arguments: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_undivided"));
            command.env("LD_LIBRARY_PATH", folder.path()).envs([("VERSION", version), ("STATUS", status)]);
            let output = command.args(arguments.split(' ')).output().unwrap();
            (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
        };
        for (arguments, expected) in [("info", 0), ("verify flux --device cuda", 2)] {
            let (code, text) = undivided(arguments);
            assert!(code == Some(expected) && text.contains(words), "{arguments}: {code:?}\n{text}");
        }
        let (code, text) = undivided("verify flux --filter L64");
        assert!(code == Some(0) && text.starts_with("cpu"), "{code:?}\n{text}");
    }
}
