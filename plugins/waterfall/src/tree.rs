//! The order of the rows, and the lines that join them.

use spanloom_plugin::{Span, Trace};

/// Deeper spans are drawn at this depth, so that their names still fit.
const MAX_DEPTH: usize = 8;

pub(crate) struct Row<'a> {
    pub(crate) span: Span<'a>,
    /// The tree lines before the span's name.
    pub(crate) branch: String,
    /// The tree lines before each of the span's notes.
    pub(crate) margin: String,
}

/// The rows in depth-first order, with siblings sorted by start.
pub(crate) fn rows(trace: Trace<'_>) -> Vec<Row<'_>> {
    let mut spans: Vec<_> = trace.spans().collect();
    spans.sort_by_cached_key(Span::start);
    let mut children = vec![Vec::new(); spans.len()];
    let mut roots = Vec::new();
    for span in spans {
        match span.parent() {
            Some(parent) => children[parent.index() as usize].push(span),
            None => roots.push(span),
        }
    }

    let mut rows = Vec::new();
    let mut stack: Vec<_> = (roots.into_iter().rev())
        .map(|span| (span, 0, String::new(), String::new()))
        .collect();
    while let Some((span, depth, branch, indent)) = stack.pop() {
        let children = &children[span.index() as usize];
        let margin = indent.clone() + if children.is_empty() { "   " } else { "│  " };
        rows.push(Row {
            span,
            branch,
            margin,
        });
        for (from_last, &child) in children.iter().rev().enumerate() {
            let (branch, below) = match from_last {
                0 => ("└─ ", "   "),
                _ => ("├─ ", "│  "),
            };
            let below = if depth < MAX_DEPTH { below } else { "" };
            stack.push((
                child,
                depth + 1,
                indent.clone() + branch,
                indent.clone() + below,
            ));
        }
    }
    rows
}
