//! NumPy's file format, version 1.0.

use spanloom_plugin::Tensor;

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
const ALIGNMENT: usize = 64;
/// NumPy before 2.0 cannot load more dimensions.
const MAX_DIMENSIONS: usize = 32;

/// The array that a tensor's bytes are stored as.
pub(crate) struct Layout {
    descriptor: &'static str,
    shape: Vec<i64>,
    /// `bits` or `bytes`, if the array does not have the tensor's own type and shape.
    pub(crate) stand_in: Option<&'static str>,
}

impl Layout {
    /// Returns `None` for a tensor without data.
    pub(crate) fn of(tensor: &Tensor<'_>) -> Option<Self> {
        let is_sound = tensor.problem.is_none();
        if !is_sound && tensor.size == 0 {
            return None;
        }
        let typed = descriptor(&tensor.dtype)
            .filter(|_| is_sound && tensor.shape.len() <= MAX_DIMENSIONS)
            .map(|descriptor| Self {
                descriptor,
                shape: tensor.shape.clone(),
                stand_in: (tensor.dtype == "BF16").then_some("bits"),
            });
        Some(typed.unwrap_or(Self {
            descriptor: "|u1",
            shape: vec![tensor.size as i64],
            stand_in: Some("bytes"),
        }))
    }

    pub(crate) fn header(&self) -> Vec<u8> {
        let sizes: String = self.shape.iter().map(|size| format!("{size},")).collect();
        let descriptor = self.descriptor;
        let fields = format!("{{'descr':'{descriptor}','fortran_order':False,'shape':({sizes})}}");
        let before = MAGIC.len() + size_of::<u16>();
        let length = (before + fields.len() + 1).next_multiple_of(ALIGNMENT) - before;
        let padded = format!("{fields:width$}\n", width = length - 1);
        [MAGIC, &(length as u16).to_le_bytes(), padded.as_bytes()].concat()
    }
}

/// NumPy's descriptor for a type. `BYTES` has none: it would need objects, whose files run code when loaded.
fn descriptor(dtype: &str) -> Option<&'static str> {
    Some(match dtype {
        "BOOL" => "|b1",
        "UINT8" => "|u1",
        "UINT16" | "BF16" => "<u2",
        "UINT32" => "<u4",
        "UINT64" => "<u8",
        "INT8" => "|i1",
        "INT16" => "<i2",
        "INT32" => "<i4",
        "INT64" => "<i8",
        "FP16" => "<f2",
        "FP32" => "<f4",
        "FP64" => "<f8",
        _ => return None,
    })
}
