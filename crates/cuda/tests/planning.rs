//! What holds for the plan of any problem.

mod problems;

use problems::Options;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use undivided_core::DType;
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::{Chip, Plan};

const SCRATCH_ALLOWANCE: usize = 32_000_000;

/// Any options, at sizes from one token to a million, with dims that need no padded copy.
fn any_options() -> impl Strategy<Value = Options> {
    let size = |bits: u32| (0..=bits).prop_flat_map(|bits| 1..=1usize << bits);
    let sizes = (size(10), size(20), size(20), size(5), size(5));
    let choice = Options::COUNTS.map(|count| 0..count);
    (choice, sizes, [1..=32usize, 1..=32usize])
        .prop_map(|(choice, (batch, queries, keys, group, kv_heads), dims)| Options {
            sizes: [batch, queries, keys, group * kv_heads, kv_heads],
            dims: dims.map(|eights| 8 * eights),
            ..Options::new(choice)
        })
        .prop_filter("valid, and within a GPU's memory", |options| {
            let [batch, queries, keys, heads, _] = options.sizes;
            options.is_valid()
                && batch * queries.max(keys) * heads < 1 << 27
                && batch * heads * queries * keys < 1 << 36
        })
}

/// Any options that take the mma kernels, with any head dims, and a chip for them.
fn any_for_mma() -> impl Strategy<Value = (Options, Chip)> {
    let chips = prop::sample::select(vec![Chip { mma_only: true, ..Chip::H100 }, Chip::A100, Chip::RTX_4090]);
    let dim = || prop_oneof![1..=64usize, Just(64)].prop_map(|eights| 8 * eights);
    (any_options(), [dim(), dim()], any::<bool>(), chips).prop_map(|(options, dims, is_single, chip)| {
        (Options { dims, dtype: if is_single { DType::F32 } else { options.dtype }, ..options }, chip)
    })
}

fn kernels(plan: &Plan) -> Vec<String> {
    plan.launches.iter().map(|launch| format!("{:?}", launch.kernel)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn scratch_is_bounded(options in any_options()) {
        let options = Options { mask: false, bias: None, ..options };
        let ([batch, queries, keys, heads, kv_heads], [dim, value_dim]) = (options.sizes, options.dims);
        let [forward, backward] = options.plans(&Chip::H100, true);
        prop_assert!(forward.scratch_bytes <= SCRATCH_ALLOWANCE);
        let gradients = 4 * batch * (queries * heads * dim + keys * kv_heads * (dim + value_dim));
        prop_assert!(backward.scratch_bytes <= gradients + SCRATCH_ALLOWANCE, "{} bytes", backward.scratch_bytes);
    }

    /// Beside each row's stats, which are four floats.
    #[test]
    fn scratch_is_bounded_on_the_mma_path((options, chip) in any_for_mma()) {
        let options = Options { mask: false, bias: None, ..options };
        let ([batch, queries, keys, heads, kv_heads], [dim, value_dim]) = (options.sizes, options.dims);
        let [forward, backward] = options.plans(&chip, true);
        let cuts_keys = kernels(&forward).iter().any(|kernel| kernel.starts_with("Decode"));
        prop_assert!(forward.scratch_bytes <= usize::from(cuts_keys) * SCRATCH_ALLOWANCE);
        let gradients = 4 * batch * (queries * heads * (dim + 4) + keys * kv_heads * (dim + value_dim));
        prop_assert!(backward.scratch_bytes <= gradients + SCRATCH_ALLOWANCE, "{} bytes", backward.scratch_bytes);
    }

    /// The same kernels give the same bits, so a lack of flags cannot change a result.
    #[test]
    fn flags_change_no_kernel(options in any_options()) {
        for (with, without) in options.plans(&Chip::H100, true).iter().zip(&options.plans(&Chip::H100, false)) {
            prop_assert!(!without.uses_flags);
            prop_assert_eq!(kernels(with), kernels(without));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_launch_builds_and_fits(options in any_options()) {
        for launch in options.plans(&Chip::H100, true).iter().flat_map(|plan| &plan.launches) {
            let kernel = launch.kernel.build();
            prop_assert!(launch.blocks > 0 && kernel.shared_bytes <= Chip::H100.shared_bytes);
            prop_assert_eq!(kernel.text.lines().filter(|line| line.starts_with("  .param")).count(), launch.arguments.len());
        }
    }

    #[test]
    fn mma_launches_fit_and_need_nothing_of_hopper((options, chip) in any_for_mma()) {
        for launch in options.plans(&chip, true).iter().flat_map(|plan| &plan.launches) {
            let kernel = launch.kernel.build();
            prop_assert!(launch.blocks > 0 && kernel.shared_bytes <= chip.shared_bytes);
            prop_assert!(kernel.text.contains(".target sm_80") && !launch.pdl);
        }
    }
}

#[test]
fn features_that_are_off_emit_nothing() {
    let text = |options: Options| {
        let mut kernels = options.plans(&Chip::H100, true)[0].launches.clone().into_iter().map(|launch| launch.kernel);
        kernels.find(|kernel| matches!(kernel, Variant::Forward(_))).unwrap().build().text
    };
    let plain = text(Options::PLAIN);
    for (options, mark) in [
        (Options { softcap: true, ..Options::PLAIN }, "tanh"),
        (Options { alibi: true, ..Options::PLAIN }, "[_problem_scoring_per_head_0_address]"),
        (Options { sinks: true, ..Options::PLAIN }, "[_problem_scoring_sinks]"),
        (Options { mask: true, ..Options::PLAIN }, "[_problem_mask_address]"),
        (Options { dropout: true, ..Options::PLAIN }, "[_problem_dropout_threshold]"),
        (Options { packed: true, ..Options::PLAIN }, "[_problem_geometry_lengths_0]"),
    ] {
        assert!(text(options).contains(mark) && !plain.contains(mark), "{mark}");
    }
}

/// dk and dv sum over the queries of all heads of a group.
#[test]
fn only_very_long_sums_take_two_levels() {
    for chip in [Chip::H100, Chip::A100] {
        let flushes = |sizes, window| {
            let plans = Options { sizes, window, deterministic: true, ..Options::PLAIN }.plans(&chip, true);
            plans.map(|plan| kernels(&plan).iter().filter(|kernel| kernel.contains("flush_interval: Some")).count())
        };
        assert_eq!(flushes([1, 1 << 17, 1 << 17, 2, 2], [-1, 0]), [0, 0]);
        assert_eq!(flushes([1, 1 << 22, 1 << 22, 2, 2], [-1, 0]), [1, if chip == Chip::H100 { 1 } else { 2 }]);
        assert_eq!(flushes([1, 1 << 22, 1 << 22, 2, 2], [1 << 21, 0]), [1, 2]);
        assert_eq!(flushes([1, 1 << 22, 1 << 22, 2, 2], [4095, 0]), [0, 0]);
        assert_eq!(flushes([1, 1 << 16, 1 << 16, 32, 4], [-1, -1]), [0, 1]);
    }
}

#[test]
fn each_card_takes_its_path() {
    let path = |capability| Chip { capability, ..Chip::H100 }.path().map_err(|error| error.to_string());
    assert_eq!(
        [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)].map(|of| path(of).unwrap()),
        ["mma", "mma", "hopper", "mma", "mma"]
    );
    assert_eq!(Chip { mma_only: true, ..Chip::H100 }.path().unwrap(), "mma");
    assert!(path((7, 5)).unwrap_err().contains("8.0 (Ampere) or later, got 7.5"));
}

#[test]
fn a_deterministic_pass_on_the_mma_path_has_no_atomic_additions() {
    let adds = |deterministic| {
        let [_, backward] = Options { deterministic, ..Options::PLAIN }.plans(&Chip::A100, true);
        backward.launches.iter().any(|launch| launch.kernel.build().text.contains(" red."))
    };
    assert!(adds(false) && !adds(true));
}
