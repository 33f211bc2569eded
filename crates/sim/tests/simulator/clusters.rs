//! Blocks of a cluster reach each other's shared memory, and are caught where nothing orders that.

use undivided_ptx::hopper::cluster;
use undivided_ptx::launch::{Address, Kernel, Launch, Plan};
use undivided_ptx::{I32, Parameter, Target, build, grid};
use undivided_sim::{Fault, Result, Settings, Simulator};

use crate::samples::words;

const THREADS: usize = 64;
const BLOCKS: usize = 4;

/// Each block writes its index to the next one of its cluster, and reads what the one after that was given.
fn exchange(syncs: [bool; 3]) -> Kernel {
    build::<[Address; 1]>("exchange", Target::Hopper, THREADS, |[out], shared| {
        let (rank, place) = (cluster::declare(BLOCKS), shared.take("words", 4 * THREADS, 4) + grid::thread() * 4);
        let sync = |index: usize| syncs[index].then(cluster::sync);
        sync(0);
        place.in_block((rank + 1) % BLOCKS).store(&[grid::block()]);
        sync(1);
        let [value]: [I32; 1] = place.in_block((rank + 2) % BLOCKS).load();
        out.index(grid::block() * THREADS + grid::thread(), 4).store(value);
        sync(2);
    })
}

fn simulate(kernel: Kernel, blocks: usize, seed: u64) -> Result<Vec<u32>> {
    let mut simulator = Simulator::new(Settings { multiprocessors: 5, seed, ..Settings::default() });
    let out = simulator.memory.allocate("out", vec![0; 4 * THREADS * blocks]);
    let arguments = [Address::Absolute(out)].to_arguments();
    let launches = vec![Launch { kernel, blocks: blocks as u32, arguments, pdl: false }];
    simulator.run(&Plan { launches, scratch_bytes: 0, uses_flags: false }, Kernel::clone)?;
    Ok(words(simulator.memory.contents(out)))
}

#[test]
fn blocks_exchange_values() {
    let expected: Vec<u32> = [1, 2, 3, 0, 5, 6, 7, 4].into_iter().flat_map(|block| [block; THREADS]).collect();
    (0..4).for_each(|seed| assert_eq!(simulate(exchange([true; 3]), 8, seed).unwrap(), expected));
    assert_eq!(simulate(exchange([true; 3]), 6, 0).unwrap_err().fault, Fault::BadLaunch);
}

#[test]
fn each_barrier_is_missed() {
    for (missing, seed) in (0..3).flat_map(|missing| (0..4).map(move |seed| (missing, seed))) {
        let report = simulate(exchange([0, 1, 2].map(|sync| sync != missing)), 4, seed).unwrap_err();
        assert_eq!(report.fault, Fault::Race, "{report}");
    }
}
