//! Black-box tests of the real binary, kernel and Redis. Run them with `cargo xtask test`.

mod backstop;
mod demo;
mod fleet;
mod identity;
mod kernel;
mod limits;
mod packets;
mod proxy;
mod redis;
mod reload;
