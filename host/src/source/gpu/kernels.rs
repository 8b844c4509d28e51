//! Loads and launches the kernels of kernels.cu. The constants and `repr(C)` structs are that
//! file's.

use std::ffi::{CStr, c_void};

use cudarc::driver::sys::CUdevice;

use super::driver::{DeviceMemory, Driver, Failure, Function, Module, Stream};
use super::layout::{Axis, Layout};
use super::pool::{SLOTS, Slot};
use crate::model::tensor::{Finite, Stats};

const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("kernels.ptx"), "\0").as_bytes()) {
        Ok(ptx) => ptx,
        Err(_) => panic!("kernels.ptx is not text"),
    };

const THREADS: u32 = 512;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 2;
const CHUNK: u64 = 16;
const LOADS: u64 = 4;
const MAX_DIMENSIONS: usize = 8;
const SUM_SCALE: f64 = 1.0 / (1u64 << 44) as f64;

#[derive(Default)]
#[repr(C)]
struct Dimensions {
    sizes: [u64; MAX_DIMENSIONS],
    strides: [i64; MAX_DIMENSIONS],
    count: u64,
}

#[repr(C)]
struct Rows {
    start: u64,
    row_bytes: u64,
    chunks_per_row: u64,
    chunks: u64,
    dimensions: Dimensions,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Summary {
    nans: u64,
    infinities: u64,
    min: f64,
    max: f64,
    scaled_sum: f64,
}

/// The kernels in one context.
pub(super) struct Kernels {
    driver: Driver,
    reduce: Function,
    gather: Function,
    /// The most blocks that the device runs at once.
    max_blocks: u32,
    /// A `Scratch` for each slot of the pool.
    scratch: DeviceMemory,
    _module: Module,
}

/// What turns the [`Summary`] of a launch into statistics.
pub(super) struct Reduction {
    elements: u64,
    /// Less than `elements` if a stride is zero, since repeated elements are read once.
    elements_read: u64,
}

impl Kernels {
    /// The driver compiles them here, which takes about a second unless it has them cached.
    pub(super) fn load(driver: Driver, device: CUdevice) -> Result<Self, Failure> {
        let module = driver.load_module(PTX)?;
        let max_blocks = driver.multiprocessors(device)? * BLOCKS_PER_MULTIPROCESSOR;
        let stream = driver.create_stream()?;
        let kernels = Self {
            driver,
            reduce: driver.function(&module, c"spanloom_reduce")?,
            gather: driver.function(&module, c"spanloom_gather")?,
            max_blocks,
            scratch: driver.allocate_zeroed(SLOTS * scratch_bytes(max_blocks), &stream)?,
            _module: module,
        };
        if let Err(failure) = driver.synchronize(&stream) {
            // The scratch memory may still be written.
            std::mem::forget(kernels);
            return Err(failure);
        }
        Ok(kernels)
    }

    /// Whether the kernels can read a tensor like this.
    pub(super) fn accept(layout: &Layout) -> bool {
        layout.start.is_multiple_of(layout.element_bytes) && layout.axes.len() <= MAX_DIMENSIONS
    }

    /// Queues the kernel that writes a tensor's [`Summary`] to the slot.
    ///
    /// # Safety
    ///
    /// The layout is one that they [`accept`](Self::accept), in memory that the stream's context
    /// can read. That memory, the slot and the kernels are kept until the kernel has run.
    pub(super) unsafe fn reduce(
        &self,
        layout: &Layout,
        slot: &Slot,
        stream: Stream,
    ) -> Result<Reduction, Failure> {
        let ordered = layout.in_memory_order();
        let rows = Rows::of(&ordered);
        let dtype = layout.dtype as u32;
        let scratch =
            self.scratch.address() + (slot.index() * scratch_bytes(self.max_blocks)) as u64;
        let result = slot.summary();
        let parameters = [
            pointer(&rows),
            pointer(&dtype),
            pointer(&scratch),
            pointer(&result),
        ];
        let blocks = self.blocks_for(rows.chunks.div_ceil(LOADS));
        // SAFETY: the scratch memory is the slot's own, and the caller vouches for the rest.
        unsafe { (self.driver).launch(self.reduce, blocks, THREADS, stream, &parameters) }?;
        Ok(Reduction {
            elements: layout.elements,
            elements_read: ordered.elements,
        })
    }

    /// Queues the kernel that copies a strided tensor to `to`, in row-major order.
    ///
    /// # Safety
    ///
    /// As for [`reduce`](Self::reduce). `to` is pinned memory, aligned to 16 bytes, that has room.
    pub(super) unsafe fn gather(
        &self,
        layout: &Layout,
        to: *mut u8,
        stream: Stream,
    ) -> Result<(), Failure> {
        let (row_bytes, outer) = layout.rows();
        let word_bytes = alignment(layout.start | row_bytes, outer);
        let row = Axis {
            size: row_bytes / word_bytes,
            stride: word_bytes as i64,
        };
        let dimensions = Dimensions::of((row.size > 1).then_some(&row).into_iter().chain(outer));
        let words = layout.bytes() / word_bytes;
        let word_bytes = word_bytes as u32;
        let parameters = [
            pointer(&dimensions),
            pointer(&layout.start),
            pointer(&to),
            pointer(&words),
            pointer(&word_bytes),
        ];
        let blocks = self.blocks_for(words);
        // SAFETY: the caller vouches for both ranges.
        unsafe { (self.driver).launch(self.gather, blocks, THREADS, stream, &parameters) }
    }

    fn blocks_for(&self, threads: u64) -> u32 {
        threads.div_ceil(THREADS.into()).min(self.max_blocks.into()) as u32
    }
}

impl Dimensions {
    fn of<'a>(axes: impl IntoIterator<Item = &'a Axis>) -> Self {
        let mut dimensions = Self::default();
        for (index, axis) in axes.into_iter().enumerate() {
            dimensions.sizes[index] = axis.size;
            dimensions.strides[index] = axis.stride;
            dimensions.count += 1;
        }
        dimensions
    }
}

impl Rows {
    fn of(layout: &Layout) -> Self {
        let (row_bytes, outer) = layout.rows();
        let step = alignment(0, outer);
        // The furthest into a chunk that any row can start.
        let latest_start = CHUNK - step + layout.start % step;
        let chunks_per_row = (latest_start + row_bytes).div_ceil(CHUNK);
        Self {
            start: layout.start,
            row_bytes,
            chunks_per_row,
            chunks: chunks_per_row * (layout.bytes() / row_bytes),
            dimensions: Dimensions::of(outer),
        }
    }
}

impl Reduction {
    pub(super) fn stats(&self, summary: Summary) -> Stats {
        let Summary {
            nans,
            infinities,
            min,
            max,
            scaled_sum,
        } = summary;
        let repeats = self.elements / self.elements_read;
        let finite = self.elements_read - nans - infinities;
        Stats {
            count: self.elements,
            nans: nans * repeats,
            infinities: infinities * repeats,
            finite: (finite > 0).then(|| Finite {
                min,
                max,
                // Rounding must not take it out of the range.
                mean: (scaled_sum / finite as f64 / SUM_SCALE).max(min).min(max),
            }),
        }
    }
}

/// The size of a `Scratch`.
fn scratch_bytes(blocks: u32) -> usize {
    size_of::<u64>() + blocks as usize * size_of::<Summary>()
}

/// The largest power of two, up to a chunk, that divides `bytes` and every stride.
fn alignment(bytes: u64, axes: &[Axis]) -> u64 {
    let bits = (axes.iter()).fold(CHUNK | bytes, |bits, axis| {
        bits | axis.stride.unsigned_abs()
    });
    1 << bits.trailing_zeros()
}

fn pointer<T>(parameter: &T) -> *const c_void {
    std::ptr::from_ref(parameter).cast()
}
