//! The suite `basics`: a small f32 task for each kind of kernel. `verify --task` runs one.

use undivided::{DType, Device, Layout};
use undivided_core::rowwise::Algorithm;

use super::attention::Attention;
use super::matmul::Matmul;
use super::rowwise::Rowwise;
use crate::operation::{Suite, Workload};

pub const SUITE: Suite = Suite { name: "basics", about: "the five first kernels that people write", make };

pub const TASKS: [&str; 5] = ["vector_add", "row_softmax", "online_softmax", "matmul", "attention"];

fn make(_: Device) -> Vec<Workload> {
    let ([add, row, online, matmul, attention], dtype) = (TASKS, DType::F32);
    let softmax = |algorithm| Rowwise::softmax(dtype, [128, 257], Some(algorithm));
    vec![
        Workload::new(add, Rowwise::add(dtype, 4097)),
        Workload::new(row, softmax(Algorithm::Row)),
        Workload::new(online, softmax(Algorithm::Online)),
        Workload::new(matmul, Matmul::new(dtype, [64, 96, 48])),
        Workload::new(attention, Attention { dtype, layout: Layout::Bhsd, ..Attention::new([1, 16, 2, 32]) }),
    ]
}
