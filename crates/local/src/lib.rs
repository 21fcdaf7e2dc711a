//! The embedded cluster behind `tiphys run`.
