//! The range and mean of a tensor, and how many of its elements are not finite.

use half::f16;
use half::slice::HalfFloatSliceExt;
use serde::{Deserialize, Serialize};
use wide::f32x8;

use super::DataType;

/// Floats are summed in single precision over this many, and in double precision beyond.
const BLOCK: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Stats {
    pub(crate) count: u64,
    pub(crate) nans: u64,
    pub(crate) infinities: u64,
    /// Absent if no element is finite.
    pub(crate) finite: Option<Finite>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Finite {
    pub(crate) min: f64,
    pub(crate) max: f64,
    pub(crate) mean: f64,
}

/// The statistics of data that comes in pieces of any size.
pub(crate) struct RunningStats {
    dtype: DataType,
    so_far: Stats,
    /// Buffered bytes that do not fill a chunk yet.
    pending: Vec<u8>,
}

impl RunningStats {
    /// A multiple of the block size of every type, and small enough to stay in the processor's cache.
    const CHUNK_BYTES: usize = 32 << 10;

    /// `BYTES` have no statistics.
    pub(crate) fn new(dtype: DataType) -> Option<Self> {
        let (so_far, pending) = (Stats::of(dtype, &[])?, Vec::new());
        Some(Self {
            dtype,
            so_far,
            pending,
        })
    }

    pub(crate) fn add(&mut self, piece: &[u8]) {
        let (head, rest) = piece.split_at(piece.len().min(Self::CHUNK_BYTES - self.pending.len()));
        self.pending.extend_from_slice(head);
        if self.pending.len() == Self::CHUNK_BYTES {
            let (chunks, tail) = rest.split_at(rest.len() - rest.len() % Self::CHUNK_BYTES);
            self.so_far = self
                .finish()
                .merge(Stats::of(self.dtype, chunks).unwrap_or_default());
            self.pending.clear();
            self.pending.extend_from_slice(tail);
        }
    }

    pub(crate) fn finish(&self) -> Stats {
        self.so_far
            .merge(Stats::of(self.dtype, &self.pending).unwrap_or_default())
    }
}

impl Stats {
    /// Over the whole elements of `data`. `BYTES` have no statistics.
    pub(crate) fn of(dtype: DataType, data: &[u8]) -> Option<Self> {
        Some(match dtype {
            DataType::Bool => fold(data, |[byte]| (byte != 0).into()),
            DataType::Uint8 => fold(data, |b| u8::from_le_bytes(b).into()),
            DataType::Uint16 => fold(data, |b| u16::from_le_bytes(b).into()),
            DataType::Uint32 => fold(data, |b| u32::from_le_bytes(b).into()),
            DataType::Uint64 => fold(data, |b| u64::from_le_bytes(b) as f64),
            DataType::Int8 => fold(data, |b| i8::from_le_bytes(b).into()),
            DataType::Int16 => fold(data, |b| i16::from_le_bytes(b).into()),
            DataType::Int32 => fold(data, |b| i32::from_le_bytes(b).into()),
            DataType::Int64 => fold(data, |b| i64::from_le_bytes(b) as f64),
            DataType::Fp16 => of_floats(data, |block, floats| {
                let mut halves = [f16::ZERO; BLOCK];
                convert(block, &mut halves, f16::from_le_bytes);
                halves[..floats.len()].convert_to_f32_slice(floats);
            }),
            DataType::Bf16 => of_floats(data, |block, floats| {
                convert(block, floats, |b| {
                    f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)
                });
            }),
            DataType::Fp32 => of_floats(data, |block, floats| {
                convert(block, floats, f32::from_le_bytes)
            }),
            DataType::Fp64 => fold(data, f64::from_le_bytes),
            DataType::Bytes => return None,
        })
    }

    /// Combines the statistics of two parts of a tensor.
    fn merge(self, other: Self) -> Self {
        let finite = match (self.finite, other.finite) {
            (Some(a), Some(b)) => {
                let share = other.finite_count() / (self.finite_count() + other.finite_count());
                let (min, max) = (a.min.min(b.min), a.max.max(b.max));
                let mean = (a.mean * (1.0 - share) + b.mean * share).clamp(min, max);
                Some(Finite { min, max, mean })
            }
            (a, b) => a.or(b),
        };
        Self {
            count: self.count + other.count,
            nans: self.nans + other.nans,
            infinities: self.infinities + other.infinities,
            finite,
        }
    }

    fn finite_count(&self) -> f64 {
        (self.count - self.nans - self.infinities) as f64
    }

    pub(crate) fn all_finite(&self) -> bool {
        self.nans == 0 && self.infinities == 0
    }
}

#[inline]
fn convert<const N: usize, T>(from: &[[u8; N]], to: &mut [T], read: impl Fn([u8; N]) -> T) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = read(from);
    }
}

/// Whole blocks of finite floats take vector instructions. `read` converts a block to single precision.
fn of_floats<const N: usize>(data: &[u8], read: impl Fn(&[[u8; N]], &mut [f32])) -> Stats {
    let (mut min, mut max) = (f32x8::splat(f32::INFINITY), f32x8::splat(f32::NEG_INFINITY));
    let (mut sum, mut count) = (0.0, 0);
    let mut others = Stats::default();
    let mut floats = [0.0; BLOCK];
    for block in data.as_chunks().0.chunks(BLOCK) {
        let floats = &mut floats[..block.len()];
        read(block, floats);
        let (mut block_min, mut block_max, mut block_sum) = (min, max, f32x8::ZERO);
        for &lanes in floats.as_chunks::<8>().0 {
            let lanes = f32x8::from(lanes);
            block_min = block_min.fast_min(lanes);
            block_max = block_max.fast_max(lanes);
            block_sum += lanes;
        }
        // A NaN or an infinity among them shows in the sum.
        let block_sum: f64 = block_sum.to_array().into_iter().map(f64::from).sum();
        if block.len() == BLOCK && block_sum.is_finite() {
            (min, max) = (block_min, block_max);
            sum += block_sum;
            count += BLOCK as u64;
        } else {
            others = others.merge(of_numbers(floats.iter().map(|&float| float.into())));
        }
    }
    let min = min
        .to_array()
        .into_iter()
        .fold(f32::INFINITY, f32::min)
        .into();
    let max = max
        .to_array()
        .into_iter()
        .fold(f32::NEG_INFINITY, f32::max)
        .into();
    let finite = (count > 0).then(|| Finite {
        min,
        max,
        mean: (sum / count as f64).clamp(min, max),
    });
    others.merge(Stats {
        count,
        finite,
        ..Stats::default()
    })
}

fn fold<const N: usize>(data: &[u8], read: impl Fn([u8; N]) -> f64) -> Stats {
    of_numbers(data.as_chunks().0.iter().map(|&bytes| read(bytes)))
}

fn of_numbers(numbers: impl ExactSizeIterator<Item = f64> + Clone) -> Stats {
    let (mut min, mut max, mut sum) = (f64::INFINITY, f64::NEG_INFINITY, 0.0);
    let (mut nans, mut infinities) = (0, 0);
    for number in numbers.clone() {
        if number.is_finite() {
            min = if number < min { number } else { min };
            max = if number > max { number } else { max };
            sum += number;
        } else if number.is_nan() {
            nans += 1;
        } else {
            infinities += 1;
        }
    }
    let count = numbers.len() as u64;
    let finite = (count - nans - infinities) as f64;
    let mean = if sum.is_finite() {
        sum / finite
    } else {
        // The sum overflowed. Divide before adding, since the mean itself is finite.
        numbers
            .filter(|n| n.is_finite())
            .map(|n| n / finite)
            .sum::<f64>()
            .clamp(min, max)
    };
    Stats {
        count,
        nans,
        infinities,
        finite: (finite > 0.0).then_some(Finite { min, max, mean }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(numbers: &[f64]) -> Stats {
        let data: Vec<_> = numbers.iter().flat_map(|n| n.to_le_bytes()).collect();
        Stats::of(DataType::Fp64, &data).unwrap()
    }

    #[test]
    fn floats_in_blocks_and_in_pieces_give_what_they_give_one_by_one() {
        let mut random = fastrand::Rng::with_seed(27);
        for round in 0..60 {
            let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX];
            let mut floats =
                Vec::from_iter((0..random.usize(..40_000)).map(|_| random.f32() * 9.0 - 3.0));
            for _ in 0..(round % 5).min(floats.len()) {
                let at = random.usize(..floats.len());
                floats[at] = odd[random.usize(..odd.len())];
            }
            let dtype = [DataType::Fp32, DataType::Fp16, DataType::Bf16][round % 3];
            let (data, numbers): (Vec<Vec<u8>>, Vec<f64>) = (floats.into_iter())
                .map(|float| match dtype {
                    DataType::Fp16 => (
                        f16::from_f32(float).to_le_bytes().into(),
                        f16::from_f32(float).to_f64(),
                    ),
                    DataType::Bf16 => (
                        half::bf16::from_f32(float).to_le_bytes().into(),
                        half::bf16::from_f32(float).to_f64(),
                    ),
                    _ => (float.to_le_bytes().into(), f64::from(float)),
                })
                .unzip();
            let (data, expected) = (data.concat(), of(&numbers));
            let mut running = RunningStats::new(dtype).unwrap();
            data.chunks(1 << random.usize(..18) | 1)
                .for_each(|piece| running.add(piece));
            for mut found in [running.finish(), Stats::of(dtype, &data).unwrap()] {
                if let Some((found, expected)) = found.finite.as_mut().zip(expected.finite) {
                    assert!((found.mean / expected.mean - 1.0).abs() < 1e-6);
                    found.mean = expected.mean;
                }
                assert_eq!(found, expected);
            }
        }
    }

    #[test]
    fn what_is_not_finite_is_counted_and_left_out() {
        let stats = of(&[1.0, f64::NAN, -3.0, f64::INFINITY, f64::NEG_INFINITY]);
        assert_eq!((stats.count, stats.nans, stats.infinities), (5, 1, 2));
        let Finite { min, max, mean } = stats.finite.unwrap();
        assert_eq!((min, max, mean), (-3.0, 1.0, -1.0));
        assert_eq!(of(&[f64::NAN]).finite, None);
        for count in [2, 9001] {
            assert_eq!(of(&vec![f64::MAX; count]).finite.unwrap().mean, f64::MAX);
        }
    }
}
