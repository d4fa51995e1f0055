//! The `.pb` file of one input or output: a tensor, a sequence or an optional.

use std::path::Path;

use prost::Message;

use super::external::DataFiles;
use super::proto::ContainerProto;
use super::{file, tensor};
use crate::ir::Port;
use crate::{Error, Result, Tensor};

const OF_TENSORS: i32 = 1;
const OF_SEQUENCES: i32 = 3;

/// The tensors in the file, under the names that a program knows them by.
pub fn read_port(path: &Path, port: &Port) -> Result<Vec<(String, Tensor)>> {
    if !port.is_sequence && !port.is_optional {
        return Ok(vec![(port.name.clone(), tensor::read_tensor(path)?)]);
    }
    let outer = ContainerProto::decode(file::read(path)?);
    let outer = outer
        .map_err(|cause| Error::io(path, format!("not a sequence or an optional: {cause}")))?;
    let tensors =
        outer.tensors.iter().chain(outer.sequences.iter().flat_map(|inner| &inner.tensors));
    let data = DataFiles::beside(path);
    let named = |(position, proto)| {
        let decoded =
            tensor::decode(proto, Some(&data)).map_err(|error| error.at(path.display()))?;
        Ok((port.tensor_name(position), decoded))
    };
    tensors.enumerate().map(named).collect()
}

/// Replaces the file at `path` with a port's tensors.
pub fn write_port(path: &Path, port: &Port, tensors: &[Tensor]) -> Result<()> {
    let name = port.name.clone();
    let encode = |each: &Tensor| tensor::encode(&name, &each.clone().with_narrow(port.narrow));
    let tensors: Vec<_> = tensors.iter().map(encode).collect();
    let bytes = match (port.is_optional, port.is_sequence, &tensors[..]) {
        (false, false, [only]) => only.encode_to_vec(),
        (true, true, [_, ..]) => {
            let sequences =
                vec![ContainerProto { elem_type: OF_TENSORS, tensors, ..Default::default() }];
            ContainerProto { name, elem_type: OF_SEQUENCES, sequences, ..Default::default() }
                .encode_to_vec()
        }
        _ => ContainerProto { name, elem_type: OF_TENSORS, tensors, ..Default::default() }
            .encode_to_vec(),
    };
    crate::file::replace(path, |file| file.write_all(&bytes))
}
