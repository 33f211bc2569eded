use undivided_builder::{Call, Device, Result, Tensor, bf16};

/// Rows, depth and columns, with ragged tiles on every axis: more steps than the pipeline has stages, a single step, and
/// many tiles.
const SIZES: [[usize; 3]; 3] = [[150, 328, 264], [1, 8, 8], [700, 200, 1000]];

/// Small integers, whose products sum exactly in f32.
fn element(row: usize, column: usize) -> f32 {
    ((row * 31 + column * 17 + row * column) % 13) as f32 - 6.0
}

fn matrix(shape: [usize; 2], element: impl Fn(usize, usize) -> f32) -> Vec<bf16> {
    (0..shape[0] * shape[1]).map(|at| bf16::from_f32(element(at / shape[1], at % shape[1]))).collect()
}

fn check(device: Device, sizes: [usize; 3], repeats: usize, run: impl Fn(Call) -> Result<Vec<Tensor>>) -> Result<()> {
    let [rows, depth, columns] = sizes;
    let a = Tensor::from_slice(&matrix([rows, depth], element), &[rows, depth], device)?;
    let b = Tensor::from_slice(&matrix([depth, columns], element), &[depth, columns], device)?;
    let weight = Tensor::from_slice(&matrix([columns, depth], |j, k| element(k, j)), &[columns, depth], device)?;
    let expected = matrix([rows, columns], |i, j| (0..depth).map(|k| element(i, k) * element(k, j)).sum());
    for b in [b.view(), weight.view().transpose(0, 1)?] {
        for repeat in 0..repeats {
            let outputs = run(Call::new(gemm::gemm).input(&a).input(b))?;
            assert!(outputs[0].to_vec::<bf16>()? == expected, "{sizes:?}, strides {:?}, call {repeat}", b.strides());
        }
    }
    Ok(())
}

#[test]
fn on_the_simulator() -> Result<()> {
    (0..3).try_for_each(|seed| check(Device::Cpu, SIZES[0], 1, |call| call.seed(seed).simulate()))
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_thousands_of_times() -> Result<()> {
    // SAFETY: the simulator runs the kernel on ragged tiles without a fault.
    match SIZES.into_iter().try_for_each(|sizes| check(Device::Cuda(0), sizes, 2000, |call| unsafe { call.launch() })) {
        Err(error) if error.to_string().contains("expected compute capability 9.0") => println!("SKIPPED: {error}"),
        outcome => outcome?,
    }
    Ok(())
}
