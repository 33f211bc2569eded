//! The public interface on a GPU: against the CPU, and under threads, streams and graphs.

use std::thread;

use undivided::{Attention, DType, Device, ErrorKind, Stream, Tensor, bf16};
use undivided_cuda::runtime::OwnedStream;

const GPU: Device = Device::Cuda(0);
/// Its last wave is only partly full, so on Hopper stream-K uses flags and scratch.
const UNEVEN: [usize; 4] = [1, 1536, 24, 128];

fn waves(shape: [usize; 4], frequency: f32, stream: impl Into<Stream>) -> Tensor {
    let element = |index| bf16::from_f32(((index % 10007) as f32 * frequency).sin());
    Tensor::from_slice(&(0..shape.iter().product()).map(element).collect::<Vec<_>>(), &shape, stream).unwrap()
}

fn values(tensor: &Tensor) -> Vec<bf16> {
    tensor.to_vec().unwrap()
}

fn public(owned: &OwnedStream) -> Stream {
    // SAFETY: each test drops its tensors before their stream.
    unsafe { Stream::from_cuda(0, owned.stream().handle()) }
}

#[test]
#[ignore = "needs a GPU"]
fn both_passes_agree_with_the_cpu() {
    let [on_cpu, on_gpu] = [Device::Cpu, GPU].map(|device| {
        let [q, k, v] = [0.37, 0.11, 0.73].map(|frequency| waves([2, 200, 3, 64], frequency, device));
        let saved = Attention::new().causal(true).forward_for_backward(&q, &k, &v).unwrap();
        let gradients = saved.backward(&v).unwrap();
        [saved.out(), &gradients.dq, &gradients.dk, &gradients.dv].map(values)
    });
    for (cpu, gpu) in on_cpu.iter().zip(&on_gpu) {
        let largest = cpu.iter().map(|value| value.to_f32().abs()).fold(0.0, f32::max);
        assert!(cpu.iter().zip(gpu).all(|(cpu, gpu)| (cpu.to_f32() - gpu.to_f32()).abs() < largest / 32.0));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tensors_must_share_a_device_and_a_stream() {
    let gpu = crate::gpu();
    let side = OwnedStream::new(gpu).unwrap();
    let [q, on_cpu, on_side] =
        [GPU.into(), Device::Cpu.into(), public(&side)].map(|stream: Stream| waves([1, 4, 1, 64], 1.0, stream));
    let error = |k| Attention::new().forward(&q, k, &q).unwrap_err().to_string();
    assert!(error(&on_cpu).contains("expected k on cuda:0 like q, got cpu"));
    assert!(error(&on_side).contains("expected k on stream"));
    assert_eq!(Tensor::zeros(DType::F32, &[1 << 40], GPU).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
#[ignore = "needs a GPU"]
fn threads_on_one_stream_and_on_their_own_get_the_same_bits() {
    let gpu = crate::gpu();
    let repeated = |stream: Stream, times| {
        let x = waves(UNEVEN, 0.37, stream);
        let outs: Vec<_> = (0..times).map(|_| Attention::new().forward(&x, &x, &x).unwrap()).collect();
        outs.iter().map(values).collect::<Vec<_>>()
    };
    let expected = &repeated(GPU.into(), 1)[0];
    thread::scope(|scope| {
        for shares in [true, true, false, false] {
            scope.spawn(move || {
                let own = OwnedStream::new(gpu).unwrap();
                assert!(repeated(if shares { GPU.into() } else { public(&own) }, 10).iter().all(|out| out == expected));
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays() {
    let gpu = crate::gpu();
    let owned = OwnedStream::new(gpu).unwrap();
    let (x, mut out) = (waves(UNEVEN, 0.37, public(&owned)), waves(UNEVEN, 0.0, public(&owned)));
    let mut graph = owned.stream().capture(|| Attention::new().forward_into(&x, &x, &x, &mut out, None)).unwrap();
    assert!(values(&out).iter().all(|&value| value == bf16::ZERO));
    for _ in 0..3 {
        // SAFETY: both tensors outlive the wait below.
        unsafe { graph.launch(owned.stream()) }.unwrap();
    }
    assert!(values(&out) == values(&Attention::new().forward(&x, &x, &x).unwrap()));
}
