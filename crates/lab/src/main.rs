use std::process::ExitCode;

fn main() -> ExitCode {
    undivided_lab::main(std::env::args_os(), &mut undivided_lab::NoPeers).into()
}
