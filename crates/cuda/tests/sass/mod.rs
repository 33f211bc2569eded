//! Faults that only a kernel's disassembly shows.

use std::cell::LazyCell;
use std::path::Path;
use std::process::Command;

const REMOTE_ARRIVAL: &str = "SYNCS.ARRIVE.TRANS64.RED";

/// The lines at fault in the `binary` that `ptxas` made of `ptx`.
pub fn faults(ptx: &str, ptxas: &str, binary: &Path) -> Vec<String> {
    let listing = LazyCell::new(|| {
        let output = Command::new(Path::new(ptxas).with_file_name("nvdisasm")).arg("-c").arg(binary).output();
        String::from_utf8(output.expect("nvdisasm lies beside PTXAS").stdout).unwrap()
    });
    let illegal = ptx.contains("L2::cache_hint").then(|| illegal_instruction(&listing));
    let overtaken = ptx.contains("mbarrier.arrive.shared::cluster").then(|| overtaken_load(&listing));
    let named = [("illegal", illegal.flatten()), ("a remote arrival can overtake", overtaken.flatten())];
    named.into_iter().filter_map(|(fault, line)| Some(format!("{fault}: {}", line?.trim()))).collect()
}

/// The first that has its descriptor in an odd register: see [`undivided_ptx::ampere::EvictFirst`].
fn illegal_instruction(listing: &str) -> Option<&str> {
    assert!(listing.contains("desc[UR"), "nvdisasm names no descriptor");
    let register = |line: &str| line.split_once("desc[UR")?.1.split_once(']')?.0.parse::<u32>().ok();
    listing.lines().find(|line| register(line).is_some_and(|number| number % 2 == 1))
}

/// The first load from shared memory whose result is still unused at an arrival in another block: see
/// [`undivided_ptx::hopper::Stage::release_in_cluster`]. A warp's loads return in order, so only the latest counts.
fn overtaken_load(listing: &str) -> Option<&str> {
    assert!(listing.contains(REMOTE_ARRIVAL), "nvdisasm names no remote arrival");
    let mut unused = None;
    for line in listing.lines() {
        let words = || line.split(|letter: char| !letter.is_alphanumeric());
        unused.take_if(|&mut (_, result)| words().any(|word| word == result));
        if line.contains(REMOTE_ARRIVAL) && unused.is_some() {
            return unused.map(|(load, _)| load);
        }
        let mut load = words().skip_while(|word| !["LDS", "LDSM"].contains(word));
        unused = load.find(|word| word.starts_with('R')).map(|result| (line, result)).or(unused);
    }
    None
}

#[test]
fn a_load_that_is_used_too_late_is_noticed() {
    let (load, used) = ("/*0010*/ LDS R3, [R3+0x36070] ;", "/*0020*/ R2UR UR9, R3 ;");
    let arrival = "/*0030*/ @!P1 SYNCS.ARRIVE.TRANS64.RED.A1T0 RZ, [R35+URZ], RZ ;";
    assert_eq!(overtaken_load(&[load, arrival, used].join("\n")), Some(load));
    assert_eq!(overtaken_load(&[load, used, arrival].join("\n")), None);
}
