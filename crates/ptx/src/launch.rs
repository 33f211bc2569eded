//! Work for a GPU as plain data. The runtime and the simulator both consume it.

/// A kernel's text, and what a launch of it needs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// Of the module's one entry.
    pub name: String,
    /// The PTX module.
    pub text: String,
    /// Threads in a block, along x.
    pub threads: u32,
    /// Dynamic shared memory in a block.
    pub shared_bytes: u32,
}

/// An address in global memory. Plans are made before their scratch and flags exist, so those are offsets in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Absolute(u64),
    Scratch(i64),
    Flags(i64),
}

/// Where a plan's scratch and flags were allocated.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bases {
    pub scratch: u64,
    pub flags: u64,
}

impl Address {
    pub const NULL: Self = Self::Absolute(0);

    pub fn offset(self, bytes: i64) -> Self {
        match self {
            Self::Absolute(address) => Self::Absolute(address.wrapping_add_signed(bytes)),
            Self::Scratch(offset) => Self::Scratch(offset + bytes),
            Self::Flags(offset) => Self::Flags(offset + bytes),
        }
    }

    pub fn resolve(self, bases: Bases) -> u64 {
        match self {
            Self::Absolute(address) => address,
            Self::Scratch(offset) => bases.scratch.wrapping_add_signed(offset),
            Self::Flags(offset) => bases.flags.wrapping_add_signed(offset),
        }
    }
}

/// The element type of a tensor map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MapElement {
    U8,
    F16,
    Bf16,
    F32,
}

impl MapElement {
    pub const fn bytes(self) -> u32 {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }
}

/// The swizzle of a box's 16-byte chunks in shared memory. The value is the bytes in a row of the pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Swizzle {
    None = 0,
    Bytes32 = 32,
    Bytes64 = 64,
    Bytes128 = 128,
}

/// A TMA descriptor, as the arguments of `cuTensorMapEncodeTiled`. Axis 0 is the innermost, and contiguous.
/// Out-of-bounds elements load as zero and are not stored, except that a row is stored up to a multiple of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorMap {
    /// Axes may overlap, and addresses wrap. Only the elements that a kernel copies must be mapped, and this first one.
    pub address: Address,
    pub element: MapElement,
    /// How many of the entries below count.
    pub rank: usize,
    pub extents: [u64; 5],
    /// In bytes, of axes 1 and up.
    pub strides: [u64; 4],
    /// The tile that one copy moves.
    pub box_extents: [u32; 5],
    pub swizzle: Swizzle,
}

/// The value of one kernel parameter.
#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    I32(i32),
    I64(i64),
    F32(f32),
    Pointer(Address),
    /// Boxed, or it would make every argument eight times as large.
    TensorMap(Box<TensorMap>),
}

/// One launch. `K` names the kernel: a plan holds a small key, from which the [`Kernel`] is built on first use.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch<K> {
    pub kernel: K,
    /// Blocks, along x.
    pub blocks: u32,
    /// One for each parameter, in order.
    pub arguments: Vec<Argument>,
    /// Programmatic dependent launch: the kernel may start before the stream's previous one ends, and must call
    /// [`griddep_wait`](crate::hopper::griddep_wait) before it touches global memory.
    pub pdl: bool,
}

/// Bytes of flags that a plan may use.
pub const FLAG_BYTES: usize = 2048;
/// Scratch starts at a multiple of this.
pub const SCRATCH_ALIGNMENT: usize = 256;

/// The launches of one operation, to run in order on one stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan<K> {
    pub launches: Vec<Launch<K>>,
    /// Scratch is not zeroed, and is needed until the last launch ends.
    pub scratch_bytes: usize,
    /// Flags are [`FLAG_BYTES`] of counters and semaphores that no concurrent plan uses. They are zero at the start,
    /// and left zero.
    pub uses_flags: bool,
}

impl<K> Plan<K> {
    /// This plan and then `next`, which reuses its scratch and its flags.
    pub fn then(mut self, next: Self) -> Self {
        self.launches.extend(next.launches);
        let (scratch_bytes, uses_flags) =
            (self.scratch_bytes.max(next.scratch_bytes), self.uses_flags | next.uses_flags);
        Self { scratch_bytes, uses_flags, ..self }
    }
}

impl Default for Address {
    fn default() -> Self {
        Self::NULL
    }
}
