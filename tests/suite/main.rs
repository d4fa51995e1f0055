//! The integration tests. They form one binary, so that the crate is linked once.

mod support;
