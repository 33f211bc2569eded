//! The builder as its users meet it, on the simulator. examples/gemm has a Hopper kernel.

use undivided_builder::ptx::{Address, F32, Target, TileShape, grid, parameters, when};
use undivided_builder::{Call, DType, Device, ErrorKind, Kernel, Plan, Result, Tensor, TensorView};

const THREADS: usize = 64;

parameters! {
    struct Arguments => Parameters { x: Address, stride: i32, out: Address, term: f32 }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fault {
    None,
    NoBarrier,
    PastTheEnd,
    WritesInput,
    SkipsHalf,
}

/// Reverses x through shared memory, and adds a term.
fn kernel(fault: Fault) -> Kernel<Arguments> {
    Kernel::new("reverse", Target::Ampere, THREADS, |parameters: &Parameters, shared| {
        let (values, thread) = (shared.take("values", 4 * THREADS, 4), grid::thread());
        let own = parameters.x.index(thread * parameters.stride, 4);
        (values + thread * 4).store(own.load::<F32>());
        if fault != Fault::NoBarrier {
            grid::sync_block();
        }
        let value = (values + (-thread + (THREADS - 1)) * 4).load::<F32>() + parameters.term;
        let place = parameters.out.index(thread + usize::from(fault == Fault::PastTheEnd), 4);
        let place = if fault == Fault::WritesInput { own } else { place };
        when(thread.lt(if fault == Fault::SkipsHalf { THREADS / 2 } else { THREADS }), || place.store(value));
    })
}

fn reverse(fault: Fault) -> impl Fn(&mut Plan) -> Result<()> {
    move |plan| {
        let ([x], term) = (plan.inputs()?, plan.option("term")?.unwrap_or(0.0));
        let out = plan.output(DType::F32, &[THREADS])?.address();
        plan.launch(kernel, fault, 1, Arguments { x: x.address(), stride: x.strides()[0] as i32, out, term })
    }
}

fn ramp(count: usize) -> Vec<f32> {
    (0..count).map(|at| at as f32).collect()
}

fn input() -> Tensor {
    Tensor::from_slice(&ramp(THREADS), &[THREADS], Device::Cpu).unwrap()
}

#[test]
fn strides_of_either_sign_and_options_reach_the_kernel() -> Result<()> {
    let elements = ramp(200);
    for (offset, stride) in [(5, 3), (190, -2), (7, 0)] {
        let x = TensorView::from_strided_slice(&elements, offset, &[THREADS], &[stride])?;
        let outputs = Call::new(reverse(Fault::None)).input(x).option("term", 9).option("term", 0.5).simulate()?;
        let expected = (0..THREADS as isize).rev().map(|at| (offset as isize + at * stride) as f32 + 0.5);
        assert_eq!(outputs[0].to_vec::<f32>()?, expected.collect::<Vec<_>>());
    }
    Ok(())
}

#[test]
fn launches_run_in_order_and_scratch_is_not_returned() -> Result<()> {
    let twice = |plan: &mut Plan| {
        let (x, between) = (plan.named_input("x").unwrap(), plan.scratch(DType::F32, &[THREADS])?);
        let out = plan.output(DType::F32, &[THREADS])?;
        for (from, to, blocks) in [(x, between, 1), (between, out, 1), (x, out, 0)] {
            let arguments = Arguments { x: from.address(), stride: 1, out: to.address(), term: 0.0 };
            plan.launch(kernel, Fault::None, blocks, arguments)?;
        }
        Ok(())
    };
    let outputs = Call::new(twice).named_input("x", &input()).simulate()?;
    assert_eq!((outputs.len(), outputs[0].to_vec::<f32>()?), (1, ramp(THREADS)));
    Ok(())
}

#[test]
fn a_kernels_faults_are_reported() {
    let x = input();
    let run = |fault| Call::new(reverse(fault)).input(&x).simulate();
    for (fault, words) in [
        (Fault::NoBarrier, "Race in reverse"),
        (Fault::PastTheEnd, "offset 256 of output 0, which has 256"),
        (Fault::WritesInput, "a kernel changed input 0"),
    ] {
        let message = run(fault).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    let out = run(Fault::SkipsHalf).unwrap()[0].to_vec::<f32>().unwrap();
    assert_eq!(out.iter().filter(|value| value.is_nan()).count(), THREADS / 2);
}

#[test]
fn bad_calls_name_their_cause() {
    let x = input();
    let bare = || Call::new(reverse(Fault::None));
    let call = || bare().input(&x);
    for (outcome, kind, words) in [
        (bare().simulate(), ErrorKind::Value, "expected an input"),
        (call().input(&x).simulate(), ErrorKind::Value, "expected 1 positional inputs, got 2"),
        (call().option("term", "one").simulate(), ErrorKind::Value, "expected term of type f32, got one"),
        (call().option("causal", true).simulate(), ErrorKind::Unsupported, "does not take causal"),
        (call().named_input("bias", &x).simulate(), ErrorKind::Unsupported, "does not take bias"),
        (call().multiprocessors(0).simulate(), ErrorKind::Value, "1 multiprocessor or more"),
        // SAFETY: it is refused.
        (unsafe { call().launch() }, ErrorKind::Value, "expected tensors on a GPU"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn a_tensor_map_has_the_axes_from_the_last_and_refuses_what_tma_cannot_copy() -> Result<()> {
    let mapped = |x: TensorView, check: &dyn Fn([u64; 5], [u64; 4])| {
        let operation = |plan: &mut Plan| {
            let [x] = plan.inputs()?;
            let map = x.tensor_map(TileShape { element: x.float()?, rows: 64, columns: 64 })?;
            check(map.extents, map.strides);
            Ok(())
        };
        Call::new(operation).input(x).simulate().map(drop)
    };
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(dtype, shape, Device::Cpu);
    let bshd = zeros(DType::F16, &[2, 5, 3, 8])?;
    mapped(bshd.view().transpose(1, 2)?, &|extents, strides| {
        assert_eq!((extents, &strides[..3]), ([8, 5, 3, 2, 1], &[48, 16, 240][..]));
    })?;
    let others = [zeros(DType::F16, &[4, 7])?, zeros(DType::F32, &[4, 8])?, zeros(DType::F16, &[0, 8])?];
    for x in others.iter().map(Tensor::view).chain([bshd.view().transpose(2, 3)?]) {
        assert_eq!(mapped(x, &|_, _| {}).unwrap_err().kind(), ErrorKind::Unsupported, "{x:?}");
    }
    Ok(())
}
