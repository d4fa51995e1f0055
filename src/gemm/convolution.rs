//! Forward convolutions, posed as contractions with overlapping strides and zero pads.

use super::placement::Placement;
use super::problem::packed_strides;
use super::{BoundIndex, DataType, FreeIndex, Indices, Problem, TensorName, ZeroPad, ensure};
use crate::ir::{Builder, Op, Sliding, Value};
use crate::{Error, Result};

/// Keeps the products of any three sizes inside 64 bits.
const LARGEST_SIZE: usize = 1 << 20;

/// A convolution of images A with filters B. Spatial sizes come in the order width, height, depth.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Convolution {
    /// The letters of the axes of the input, the filters and the output, the outermost first.
    layouts: [String; 3],
    axes: Vec<Axis>,
    images: usize,
    input_channels: usize,
    output_channels: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Axis {
    size: usize,
    filter: usize,
    stride: usize,
    dilation: usize,
    leading: usize,
    trailing: usize,
}

impl Axis {
    fn span(self) -> usize {
        (self.filter - 1) * self.dilation + 1
    }

    fn positions(self) -> usize {
        (self.leading + self.size + self.trailing - self.span()) / self.stride + 1
    }
}

/// The letters of a layout in the order in which this file lists axes.
fn letters(tensor: usize, spatial: usize) -> String {
    let (outer, inner) = if tensor == 1 { ("KC", "XYZ") } else { ("NC", "WHD") };
    format!("{outer}{}", &inner[..spatial])
}

impl Convolution {
    /// `identifier` is such as `ConvolutionForward_NCHW_KCYX_NCHW`. `geometry` holds six triples:
    /// the input's size, the filter, the stride, the dilation, and the leading and trailing pads.
    /// `counts` are the images, the input channels and the output channels.
    pub fn new(identifier: &str, geometry: &[usize], counts: [usize; 3]) -> Result<Self> {
        let layouts = parse_layouts(identifier).map_err(|error: Error| {
            error.at(format!("the convolution `{}`", identifier.escape_debug())).help(
                "name the layouts of the input, the filters and the output, as in \
                 ConvolutionForward_NCHW_KCYX_NCHW or ConvolutionForward_NDHWC_KZYXC_NDHWC",
            )
        })?;
        ensure!(
            geometry.len() == 18,
            "a convolution problem is six triples (size, filter, stride, dilation, leading pad, \
             trailing pad), and {geometry:?} has {} numbers",
            geometry.len()
        );
        let axis = |at: usize| {
            let [size, filter, stride, dilation, leading, trailing] =
                std::array::from_fn(|triple| geometry[3 * triple + at]);
            Axis { size, filter, stride, dilation, leading, trailing }
        };
        let axes: Vec<_> = (0..layouts[0].len() - 2).map(axis).collect();
        for axis in &axes {
            let positive = [axis.size, axis.filter, axis.stride, axis.dilation];
            ensure!(
                positive.iter().chain(&counts).all(|size| (1..=LARGEST_SIZE).contains(size))
                    && axis.leading.max(axis.trailing) <= LARGEST_SIZE,
                "a convolution's sizes must lie between 1 and {LARGEST_SIZE}: {counts:?}, {axis:?}"
            );
            ensure!(
                axis.span() <= axis.leading + axis.size + axis.trailing,
                "the filter is wider than the padded input: {axis:?}"
            );
        }
        let [images, input_channels, output_channels] = counts;
        Ok(Self { layouts, axes, images, input_channels, output_channels })
    }

    /// The convolution that a contraction is said to be. Its sizes give the counts.
    pub fn claimed_for(problem: &Problem, identifier: &str, geometry: &[usize]) -> Result<Self> {
        let axes = Self::new(identifier, geometry, [1; 3])?.axes;
        let taps = axes.iter().map(|axis| axis.filter).product::<usize>();
        let positions = axes.iter().map(|axis| axis.positions()).fold(1, usize::saturating_mul);
        let of_filters = problem.indices.free.iter().filter(|index| !index.is_a);
        let outputs = of_filters.map(|index| problem.sizes[index.d]).product::<usize>().max(1);
        let results: usize = problem.sizes_of(TensorName::D).iter().product();
        ensure!(
            problem.depth().is_multiple_of(taps) && (results / outputs).is_multiple_of(positions),
            "the problem size {:?} does not hold whole filters of {taps} taps, and whole images \
             of {positions} positions",
            problem.sizes
        );
        let counts = [results / outputs / positions, problem.depth() / taps, outputs];
        Self::new(identifier, geometry, counts)
    }

    /// The input, the filters or the output, with the axes of [`letters`].
    fn placement(&self, tensor: usize, offset: usize) -> Placement {
        let outer = [self.images, self.output_channels, self.images][tensor];
        let channels = [self.input_channels, self.input_channels, self.output_channels][tensor];
        let spatial = self.axes.iter().map(|it| [it.size, it.filter, it.positions()][tensor]);
        let sizes: Vec<_> = [outer, channels].into_iter().chain(spatial).collect();
        let letters = letters(tensor, self.axes.len());
        let order: Vec<_> =
            self.layouts[tensor].chars().rev().filter_map(|it| letters.find(it)).collect();
        let packed = packed_strides(&Vec::from_iter(order.iter().map(|&axis| sizes[axis])));
        let mut strides = vec![0; sizes.len()];
        order.iter().zip(packed).for_each(|(&axis, stride)| strides[axis] = stride);
        Placement { offset, sizes, strides }
    }

    pub(super) fn image_elements(&self) -> usize {
        self.placement(0, 0).length()
    }

    /// The contraction. D's indices are the image, the output channel and the positions; the bound
    /// ones are the input channel and the taps.
    pub fn problem(&self, data_type: DataType) -> Result<Problem> {
        let [input, filters, output] = [0, 1, 2].map(|tensor| self.placement(tensor, 0));
        let (spatial, rank) = (self.axes.len(), self.axes.len() + 2);
        let free = |d: usize| FreeIndex { is_a: d != 1, i: d.saturating_sub(1), c: d, d };
        let bound = |at: usize| BoundIndex { a: 1 + spatial + at, b: 1 + at, mirrored: [false; 2] };
        let indices = Indices {
            free: (0..rank).map(free).collect(),
            batch: Vec::new(),
            bound: (0..=spatial).map(bound).collect(),
        };
        let sizes = [&output.sizes[..], &filters.sizes[1..]].concat();
        let mut problem = Problem::new(indices, &sizes, data_type)?;
        let steps = || self.axes.iter().zip(&input.strides[2..]);
        problem.a.strides = vec![input.strides[0]];
        problem.a.strides.extend(steps().map(|(axis, step)| step.saturating_mul(axis.stride)));
        problem.a.strides.push(input.strides[1]);
        problem.a.strides.extend(steps().map(|(axis, step)| step.saturating_mul(axis.dilation)));
        for (at, (axis, step)) in steps().enumerate() {
            let end = axis.positions() * axis.stride + axis.span() - 1;
            problem.a.zero_pads.push(ZeroPad {
                anchor: 2 + at,
                bound: rank + 1 + at,
                leading: step.saturating_mul(axis.leading),
                trailing: step.saturating_mul(end - axis.leading - axis.size),
            });
        }
        problem.b.strides = filters.strides;
        (problem.c.strides, problem.d.strides) = (output.strides.clone(), output.strides);
        problem.convolution = Some(self.clone());
        problem.check().map(|()| problem)
    }

    /// Whether a problem's A and B still lie as [`Self::problem`] laid them, in plain elements.
    pub(super) fn describes(&self, problem: &Problem) -> bool {
        let layout = |it: &Problem| {
            let tensors = [&it.a, &it.b].map(|it| (it.strides.clone(), it.zero_pads.clone()));
            (it.indices.clone(), it.sizes.clone(), it.strided_batched, tensors)
        };
        problem.a.data_type.components() == 1
            && self.problem(DataType::Float).is_ok_and(|own| layout(&own) == layout(problem))
    }

    /// A or B as the IR's convolution takes it, with the width last.
    pub(super) fn view(
        &self,
        b: &Builder,
        name: TensorName,
        buffer: Value,
        offset: usize,
    ) -> Result<Value> {
        b.permute(self.placement(name as usize, offset).view(b, buffer), &self.width_last())
    }

    /// The sums, with D's axes.
    pub(super) fn apply(&self, b: &Builder, input: Value, filters: Value) -> Result<Value> {
        let sliding = self.axes.iter().rev().map(|axis| Sliding {
            stride: axis.stride,
            dilation: axis.dilation,
            before: axis.leading.into(),
            after: axis.trailing.into(),
        });
        let op = Op::Convolution { sliding: sliding.collect(), groups: 1 };
        b.permute(b.instruction(op, &[input, filters]), &self.width_last())
    }

    /// The permutation that reverses the spatial axes.
    fn width_last(&self) -> Vec<usize> {
        [0, 1].into_iter().chain((2..self.axes.len() + 2).rev()).collect()
    }
}

fn parse_layouts(identifier: &str) -> Result<[String; 3]> {
    let parts: Vec<_> = identifier.split('_').collect();
    ensure!(parts.len() >= 4, "it does not have a kind and three layouts");
    ensure!(parts[0] == "ConvolutionForward", "only ConvolutionForward is offered");
    let is_grouped = |part: &&str| part.starts_with("groups:") && *part != "groups:1";
    ensure!(!parts.iter().any(is_grouped), "only one group is offered");
    let spatial = parts[1].len().clamp(3, 5) - 2;
    let layout = |tensor: usize| {
        let (mut layout, letters) = (parts[tensor + 1].to_owned(), letters(tensor, spatial));
        if tensor == 1 {
            layout = layout.replace('W', "X").replace('H', "Y").replace('D', "Z");
        }
        ensure!(
            layout.len() == letters.len() && letters.chars().all(|it| layout.contains(it)),
            "`{}` is not an order of the letters {letters}",
            parts[tensor + 1]
        );
        Ok(layout)
    };
    Ok([layout(0)?, layout(1)?, layout(2)?])
}
