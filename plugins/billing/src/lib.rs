//! What the plugins `cost`, `list-prices` and `usage` share: the counts of a call, the rates that price
//! them, and the bill.
//!
//! `cost` makes a [`Bill`] for each call and prices it if it can. If that needs the catalogue, it leaves the
//! bill in a fact for `list-prices`. That plugin is large, so it is loaded only when such a fact first
//! appears.

mod bill;
mod counts;
mod rates;

pub use bill::{Bill, Item, OPEN_BILL, Priced, Source};
pub use counts::{Count, Counts};
pub use rates::{Catalogue, Price, Rate};
