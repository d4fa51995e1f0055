//! A loop whose body is one compiled module, and whose trip count is known before it starts.

use super::DeviceTensor;

/// What one input of the module holds in each iteration.
pub enum Feed {
    /// The iteration's number, as an i64.
    Counter,
    Fixed(DeviceTensor),
    /// `first`, and then an output of the iteration before, which has the same size.
    Carried {
        first: DeviceTensor,
        output: usize,
    },
}

pub struct Repetition {
    /// At least 1.
    pub count: usize,
    pub feeds: Vec<Feed>,
    pub output_bytes: Vec<usize>,
    /// Outputs, each with the tensor that takes its last value.
    pub lasts: Vec<(usize, DeviceTensor)>,
    /// Outputs, each with the tensor that takes all its values, one after another.
    pub stacks: Vec<(usize, DeviceTensor)>,
}
