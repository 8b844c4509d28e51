//! JSON, scanned as it passes.
//!
//! The `scanner` checks the grammar and reports tokens. The `outliner` follows them through a table
//! of declared [`Pointers`], and writes the document's [`Outline`]: the same JSON with only the
//! declared values in it. A whole document that is already in memory is read with [`view`].

mod allowance;
mod blocks;
mod hasher;
mod outline;
mod outliner;
mod pointers;
mod scanner;
#[cfg(test)]
mod tests;
pub(crate) mod text;
pub(crate) mod view;

pub(crate) use allowance::Allowance;
pub(crate) use outline::{Fold, Measure, Outline};
pub(crate) use outliner::Outliner;
pub(crate) use pointers::{Pointer, Pointers, Use};
pub(crate) use scanner::{Progress, Scanner};
