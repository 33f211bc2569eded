use undivided_builder::{Call, Device, Result, Tensor, bf16};

/// Ragged tiles on every axis, and more steps than the pipeline has stages.
const SIZES: [usize; 3] = [150, 328, 264];

/// Small integers, whose products sum exactly in f32.
fn element(row: usize, column: usize) -> f32 {
    ((row * 31 + column * 17 + row * column) % 13) as f32 - 6.0
}

fn matrix(shape: [usize; 2], element: impl Fn(usize, usize) -> f32) -> Vec<bf16> {
    (0..shape[0] * shape[1]).map(|at| bf16::from_f32(element(at / shape[1], at % shape[1]))).collect()
}

fn check(device: Device, run: impl Fn(Call) -> Result<Vec<Tensor>>) -> Result<()> {
    let [rows, depth, columns] = SIZES;
    let a = Tensor::from_slice(&matrix([rows, depth], element), &[rows, depth], device)?;
    let b = Tensor::from_slice(&matrix([depth, columns], element), &[depth, columns], device)?;
    let weight = Tensor::from_slice(&matrix([columns, depth], |j, k| element(k, j)), &[columns, depth], device)?;
    let expected = matrix([rows, columns], |i, j| (0..depth).map(|k| element(i, k) * element(k, j)).sum());
    for b in [b.view(), weight.view().transpose(0, 1)?] {
        let outputs = run(Call::new(gemm::gemm).input(&a).input(b))?;
        assert!(outputs[0].to_vec::<bf16>()? == expected, "wrong for strides {:?}", b.strides());
    }
    Ok(())
}

#[test]
fn on_the_simulator() -> Result<()> {
    (0..3).try_for_each(|seed| check(Device::Cpu, |call| call.seed(seed).simulate()))
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() -> Result<()> {
    // SAFETY: the simulator runs the same sizes without a fault.
    match check(Device::Cuda(0), |call| unsafe { call.launch() }) {
        Err(error) if error.to_string().contains("expected compute capability 9.0") => println!("SKIPPED: {error}"),
        outcome => outcome?,
    }
    Ok(())
}
