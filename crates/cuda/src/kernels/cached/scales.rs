//! The scales of FP8 caches. They are optional parameters, of the kernels that read or fill such a cache.

use undivided_ptx::{F32, I32};

use crate::kernels::parts::program::Group;
use crate::kernels::parts::scoring::HeadTensorArguments;

/// Of the keys and of the values. A null one is 1.
pub type ScaleArguments = [HeadTensorArguments; 2];

pub const KEYS: usize = 0;
pub const VALUES: usize = 1;

/// The scale of [`KEYS`] or of [`VALUES`].
pub fn load(operand: usize, sequence: I32, kv_head: I32) -> F32 {
    let tensor = Group::Scales.parameter::<ScaleArguments>(0)[operand];
    let (place, one) = (tensor.address.strided(&[sequence, kv_head], &tensor.strides), 1f32.to_bits().cast_signed());
    F32::from_bits(place.load_words_if(!tensor.address.is_null(), 4, one)[0])
}
