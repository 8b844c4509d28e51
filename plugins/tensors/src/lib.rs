//! A tar with one `.npy` file for each tensor, and a JSON record for each request.

mod archive;
mod npy;
mod record;

use std::collections::BTreeMap;
use std::io::Write;

use serde::Deserialize;
use spanloom_plugin::{Format, Framing, Inherited, Output, Result, Span, Tensor, Trace, export};

use crate::archive::{Archive, safe_name};
use crate::npy::Layout;
use crate::record::{Record, TensorRecord};

const READ_BYTES: u64 = 256 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tensors {}

export!(Tensors: Format);

impl Format for Tensors {
    fn framing(&self) -> Framing {
        Framing {
            suffix: archive::END.into(),
            ..Framing::default()
        }
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        let requests = Vec::from_iter(trace.spans_with("inference.").map(|span| span.index()));
        let steps: Vec<_> = (trace.spans().map(|span| (span, span.tensors())))
            .filter(|(span, tensors)| {
                !tensors.is_empty() || requests.binary_search(&span.index()).is_ok()
            })
            .collect();
        if steps.iter().all(|(_, tensors)| tensors.is_empty()) {
            return Ok(());
        }
        let names: BTreeMap<_, _> = (steps.iter().enumerate())
            .map(|(number, (span, _))| {
                let name = format!("{number}-{}", safe_name(&span.name()));
                (span.index(), name)
            })
            .collect();
        let mut callers = Inherited::new(|span: Span<'_>| names.get(&span.index()).cloned());

        let root = trace.root();
        let mut archive = Archive::new(out, trace.unix_nanos(root.start()) / 1_000_000_000);
        for (span, tensors) in &steps {
            let step = &names[&span.index()];
            // A distributed trace may pass through this host more than once, so its id alone is not unique.
            let folder = format!("{}-{:016x}/{step}", trace.id(), root.id());
            let mut record = Record::new(*span, step, callers.above(*span));
            for tensor in tensors {
                let is_output = tensor.role == "backend_output";
                let (list, side) = match is_output {
                    true => (&mut record.outputs, "output"),
                    false => (&mut record.inputs, "input"),
                };
                let mut entry = TensorRecord::new(tensor, *span);
                if let Some(layout) = Layout::of(tensor) {
                    let file = format!("{side}-{}-{}.npy", list.len(), safe_name(&tensor.name));
                    write_tensor(&mut archive, &format!("{folder}/{file}"), tensor, &layout)?;
                    entry.file = Some(file);
                    entry.stored_as = layout.stand_in;
                }
                list.push(entry);
            }
            let json = serde_json::to_string_pretty(&record)? + "\n";
            archive.add(
                &format!("{folder}/request.json"),
                json.len() as u64,
                |out| out.write_all(json.as_bytes()),
            )?;
        }
        Ok(())
    }
}

fn write_tensor(
    archive: &mut Archive<impl Write>,
    path: &str,
    tensor: &Tensor<'_>,
    layout: &Layout,
) -> std::io::Result<()> {
    let header = layout.header();
    archive.add(path, header.len() as u64 + tensor.size, |out| {
        out.write_all(&header)?;
        for offset in (0..tensor.size).step_by(READ_BYTES as usize) {
            let length = READ_BYTES.min(tensor.size - offset);
            out.write_all(&tensor.read(offset, length as u32))?;
        }
        Ok(())
    })
}
