//! The launch of `write_cache`.

use undivided_core::Result;
use undivided_core::attention::CacheWrite;
use undivided_ptx::launch::Address;
use undivided_ptx::warp;

use crate::kernels::Variant;
use crate::kernels::cached::write::{Arguments, Config};
use crate::plan::builder::PlanBuilder;
use crate::plan::tensor::Tensor;
use crate::plan::{Chip, Plan};

pub fn write_cache(pass: &CacheWrite, chip: &Chip) -> Result<Plan> {
    let CacheWrite { k_cache, v_cache, new_k, new_v, slots, scales } = *pass;
    let mut builder = PlanBuilder::new(chip, false)?;
    let rows = super::append::copying([Some(new_k), new_v], [k_cache, v_cache], new_k.dtype, pass.is_mla());
    let kv_heads = k_cache.shape()[2];
    let extents = [pass.tokens(), rows.tasks(kv_heads)];
    let arguments = Arguments {
        sources: [Some(new_k), new_v].map(|new| Tensor::optional(new).arguments()),
        targets: [k_cache, v_cache].map(|cache| Tensor::of(&cache).arguments()),
        slots: Tensor::of(&slots).arguments(),
        extents: extents.map(|extent| extent as i32),
        kv_heads: kv_heads as i32,
        page_size: pass.page_size() as i32,
        slot_count: pass.slot_count() as i32,
        record: Address::Absolute(chip.fault_record),
    };
    let kernel = Variant::WriteCache(Config { rows, slot_bytes: slots.dtype.bytes() }, builder.target);
    builder.launch_tasks(kernel, &extents, warp::LANES, &arguments)?;
    if rows.quantizes() && !builder.is_empty() {
        builder.add_optional(&super::scale_arguments(scales));
    }
    Ok(builder.finish())
}
