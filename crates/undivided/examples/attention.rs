//! Causal attention with grouped heads, forward and backward, on a GPU if there is one.
//!
//!     cargo run --release -p undivided --example attention

use undivided::{Attention, Device, Result, Tensor, bf16};

fn waves(shape: [usize; 4], frequency: f32, device: Device) -> Result<Tensor> {
    let element = |index| bf16::from_f32((index as f32 * frequency).sin());
    Tensor::from_slice(&(0..shape.iter().product()).map(element).collect::<Vec<_>>(), &shape, device)
}

fn main() -> Result<()> {
    let device = Device::best();
    println!("on {device}, with the {} kernels", device.path()?);

    // (batch, sequence, heads, dim): 8 query heads share 2 KV heads.
    let q = waves([2, 512, 8, 64], 0.37, device)?;
    let k = waves([2, 512, 2, 64], 0.11, device)?;
    let v = waves([2, 512, 2, 64], 0.73, device)?;
    let attention = Attention::new().causal(true);

    // The first query sees only the first key, so its output is the first value.
    let out = attention.forward(&q, &k, &v)?;
    println!("out {:?} starts {:?}", out.shape(), &out.to_vec::<bf16>()?[..4]);
    println!("v   {:?} starts {:?}", v.shape(), &v.to_vec::<bf16>()?[..4]);

    // The gradient of half the squared output is the output.
    let saved = attention.forward_for_backward(&q, &k, &v)?;
    let gradients = saved.backward(saved.out())?;
    println!("dv  {:?} starts {:?}", gradients.dv.shape(), &gradients.dv.to_vec::<bf16>()?[..4]);
    Ok(())
}
