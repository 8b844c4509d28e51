//! Checks a tensor's shape and strides against its memory, and reduces them to few axes.

use smallvec::SmallVec;

use super::{DeviceData, why};
use crate::model::tensor::{self, DataType};

/// The most elements that the kernel's scaled sums allow for. Overlapping strides can describe any number
/// of elements, so the memory's size is no bound.
const MAX_ELEMENTS: u64 = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Axis {
    pub(super) size: u64,
    /// In bytes.
    pub(super) stride: i64,
}

/// The innermost comes first.
pub(super) type Axes = SmallVec<[Axis; 8]>;

/// A numeric tensor that has elements, all of them inside its memory.
#[derive(Debug)]
pub(super) struct Layout {
    pub(super) dtype: DataType,
    /// The address of the first element.
    pub(super) start: u64,
    pub(super) element_bytes: u64,
    pub(super) elements: u64,
    pub(super) axes: Axes,
}

impl Layout {
    /// Validates the tensor's layout. Returns `Ok(None)` for memory that can only be copied verbatim:
    /// strings, or a size that does not match the shape.
    pub(super) fn of(
        dtype: DataType,
        shape: &[i64],
        data: &DeviceData,
    ) -> Result<Option<Self>, &'static str> {
        let elements = tensor::elements(shape);
        let Some(view) = &data.view else {
            let fills =
                |&(size, count): &(usize, usize)| size.checked_mul(count) == Some(data.bytes);
            let sizes = dtype.size().zip(elements).filter(fills);
            return Ok(
                sizes.map(|(size, count)| Self::contiguous(dtype, data.pointer, size, count))
            );
        };
        let element_bytes = dtype.size().ok_or(why::NOT_CONTIGUOUS)? as u64;
        let elements = elements
            .filter(|_| view.strides.len() == shape.len())
            .ok_or(why::SHAPE_MISMATCH)? as u64;
        if elements > MAX_ELEMENTS {
            return Err(why::TOO_LARGE);
        }

        // With the sizes so limited, these cannot overflow.
        let in_bytes = |elements: i128| elements * i128::from(element_bytes);
        let offset = in_bytes(view.offset as i128);
        let mut lowest = offset;
        let mut highest = offset + in_bytes(1);
        let mut axes = Axes::new();
        for (&size, &stride) in shape.iter().zip(&view.strides).rev() {
            let stride = in_bytes(stride.into());
            let reach = i128::from(size - 1) * stride;
            lowest += reach.min(0);
            highest += reach.max(0);
            if size > 1 {
                let stride = stride.try_into().or(Err(why::OUT_OF_BOUNDS))?;
                let size = size as u64;
                axes.push(Axis { size, stride });
            }
        }
        let end = i128::from(data.pointer) + highest;
        if lowest < 0 || highest > data.bytes as i128 || end > i64::MAX.into() {
            return Err(why::OUT_OF_BOUNDS);
        }
        Ok(Some(Self {
            dtype,
            start: data.pointer + offset as u64,
            element_bytes,
            elements,
            axes: merged(axes),
        }))
    }

    pub(super) fn contiguous(
        dtype: DataType,
        start: u64,
        element_bytes: usize,
        elements: usize,
    ) -> Self {
        let axis = Axis {
            size: elements as u64,
            stride: element_bytes as i64,
        };
        Self {
            dtype,
            start,
            element_bytes: element_bytes as u64,
            elements: elements as u64,
            axes: [axis].into_iter().collect(),
        }
    }

    /// The size of a row-major copy.
    pub(super) fn bytes(&self) -> u64 {
        self.elements * self.element_bytes
    }

    /// The bytes of each run of adjacent elements, and the axes along which those rows lie.
    pub(super) fn rows(&self) -> (u64, &[Axis]) {
        match self.axes.split_first() {
            Some((inner, outer)) if inner.stride == self.element_bytes as i64 => {
                (inner.size * self.element_bytes, outer)
            }
            _ => (self.element_bytes, &self.axes),
        }
    }

    pub(super) fn is_contiguous(&self) -> bool {
        self.rows().1.is_empty()
    }

    /// The same elements in the order of their addresses, without those that a stride of zero
    /// repeats. So a transposed or flipped tensor is read as a contiguous one is.
    pub(super) fn in_memory_order(&self) -> Self {
        let mut start = self.start;
        let mut axes = Axes::new();
        for &Axis { size, stride } in self.axes.iter().filter(|axis| axis.stride != 0) {
            if stride < 0 {
                start -= (size - 1) * stride.unsigned_abs();
            }
            let stride = stride.abs();
            axes.push(Axis { size, stride });
        }
        axes.sort_unstable_by_key(|axis| axis.stride);
        Self {
            start,
            elements: axes.iter().map(|axis| axis.size).product(),
            axes: merged(axes),
            ..*self
        }
    }
}

/// Merges each axis with the next inner axis if the two are contiguous.
fn merged(mut axes: Axes) -> Axes {
    axes.dedup_by(|outer, inner| {
        let continues = inner.stride.checked_mul(inner.size as i64) == Some(outer.stride);
        if continues {
            inner.size *= outer.size;
        }
        continues
    });
    axes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(shape: &[i64], offset: usize, strides: &[i64]) -> Result<Layout, &'static str> {
        // SAFETY: nothing is read.
        let data = unsafe { DeviceData::new(1000, 96, std::ptr::null_mut()) };
        Layout::of(DataType::Fp32, shape, &data.strided(offset, strides)).map(Option::unwrap)
    }

    #[test]
    fn views_of_all_the_memory_are_read_as_one_row() {
        for (shape, offset, strides) in [
            (&[2, 3, 4][..], 0, &[12, 4, 1][..]),
            (&[4, 2, 3], 0, &[1, 12, 4]),
            (&[2, 12], 23, &[-12, -1]),
            (&[5, 1, 24], 0, &[0, i64::MAX, 1]),
        ] {
            let layout = view(shape, offset, strides).unwrap().in_memory_order();
            assert_eq!((layout.start, layout.rows()), (1000, (96, &[][..])));
        }
    }

    #[test]
    fn the_largest_numbers_are_refused_without_overflow() {
        for (shape, offset, strides, problem) in [
            (&[2][..], 0, &[i64::MAX][..], "out_of_bounds"),
            (&[1 << 40], 0, &[i64::MIN], "out_of_bounds"),
            (&[], usize::MAX, &[], "out_of_bounds"),
            (&[1 << 41], 0, &[0], "too_large"),
            (&[i64::MAX, 4], 0, &[0, 0], "shape_mismatch"),
            (&[-1], 0, &[1], "shape_mismatch"),
        ] {
            assert_eq!(view(shape, offset, strides).unwrap_err(), problem);
        }
    }
}
