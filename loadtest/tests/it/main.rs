//! The test tools, tested against real servers and without Tiphys.

mod servers;
