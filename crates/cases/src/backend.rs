//! What the cases need of a path.

use undivided_core::attention::{Backward, CacheWrite, Cached, Forward, Merge, MergeBackward};
use undivided_core::{Error, ErrorKind, Result, View};
use undivided_reference::Memory;

/// A path, and the memory of one case: each case gets a new backend, which frees its buffers when it is dropped.
///
/// Every view that a backend is given lies within what it uploaded.
pub trait Backend {
    /// Copies `bytes` to a new buffer, and gives its address, a multiple of 256.
    fn upload(&mut self, bytes: &[u8]) -> Result<u64>;

    /// A whole buffer, once all work so far is done.
    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>>;

    fn forward(&mut self, pass: &Forward) -> Result<()>;

    fn backward(&mut self, pass: &Backward) -> Result<()>;

    /// Fills `prepared`, laid out by [`prepared_for`](undivided_core::attention::mask_blocks::prepared_for), for `mask`.
    fn prepare_mask(&mut self, mask: &View, prepared: &View) -> Result<()>;

    /// Softmax, add, or one of their gradients.
    fn rowwise(&mut self, _pass: &undivided_core::rowwise::Pass) -> Result<()> {
        only_attention()
    }

    fn norm(&mut self, _pass: &undivided_core::norm::Pass) -> Result<()> {
        only_attention()
    }

    fn cached(&mut self, _pass: &Cached) -> Result<()> {
        only_attention()
    }

    fn write_cache(&mut self, _pass: &CacheWrite) -> Result<()> {
        only_attention()
    }

    fn merge(&mut self, _pass: &Merge) -> Result<()> {
        only_attention()
    }

    fn merge_backward(&mut self, _pass: &MergeBackward) -> Result<()> {
        only_attention()
    }

    fn matmul(&mut self, _product: &undivided_core::matmul::Gemm) -> Result<()> {
        only_attention()
    }

    fn gated(&mut self, pass: &undivided_core::matmul::GatedGemm) -> Result<()> {
        self.matmul(&pass.gate).and_then(|()| self.matmul(&pass.up))
    }

    fn quantized(&mut self, _pass: &undivided_core::quantized::Pass) -> Result<()> {
        only_attention()
    }

    /// A step of `linear_cross_entropy`.
    fn cross_entropy(&mut self, _step: &undivided_core::cross_entropy::Step) -> Result<()> {
        only_attention()
    }

    /// A step of `experts`.
    fn experts(&mut self, _step: &undivided_core::experts::Step) -> Result<()> {
        only_attention()
    }

    /// The bad length that a pass has recorded, on a path that does not refuse such a call.
    fn recorded_fault(&mut self) -> Result<Option<String>> {
        Ok(None)
    }
}

fn only_attention() -> Result<()> {
    Err(Error::new(ErrorKind::Unsupported, "this backend runs only attention"))
}

/// The buffers of a backend that runs on the host. Their addresses are real, and may be written through.
#[derive(Default)]
pub struct HostMemory {
    /// Each buffer's address, and its bytes with the slack that aligns it.
    buffers: Vec<(u64, Vec<u8>)>,
}

const ALIGNMENT: usize = 256;

impl HostMemory {
    pub fn upload(&mut self, bytes: &[u8]) -> u64 {
        let mut buffer = vec![0; bytes.len() + ALIGNMENT];
        let slack = buffer.as_ptr().align_offset(ALIGNMENT);
        buffer.truncate(slack + bytes.len());
        buffer[slack..].copy_from_slice(bytes);
        let start = buffer.as_mut_ptr().expose_provenance() as u64;
        self.buffers.push((start, buffer));
        start + slack as u64
    }

    pub fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.bytes_mut(address, length).map(|bytes| bytes.to_vec())
    }

    pub fn bytes_mut(&mut self, address: u64, length: usize) -> Result<&mut [u8]> {
        let found = self
            .buffers
            .iter_mut()
            .find_map(|(start, bytes)| bytes.get_mut(address.checked_sub(*start)? as usize..)?.get_mut(..length));
        found.ok_or_else(|| Error::new(ErrorKind::Value, format!("no buffer has {length} bytes at {address:#x}")))
    }

    /// For reading through views.
    pub fn contents(&self) -> Memory<'_> {
        self.buffers.iter().map(|(start, bytes)| (*start, bytes.as_slice())).collect()
    }
}
