//! One session's provider, which is asked what it can run and then to compile that.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hipwright::session::Settings;
use ort_sys::{OrtGraph, OrtNode, OrtStatusPtr as Status};

use crate::abi::{self, FusionOptions, Object, Provider};
use crate::api::{self, Logger, check, guard};
use crate::graph::{Graph, Node};
use crate::{factory, kernel, partition};

struct State {
    settings: Settings,
    logger: Logger,
    has_parts: AtomicBool,
}

type Own = Object<Provider, State>;

pub fn create(settings: Settings, logger: Logger) -> *mut Provider {
    let (version, name, optional) = (abi::VERSION, factory::name, [None; 8]);
    let callbacks = Provider { version, name, capability, compile, release_kernels, optional };
    Own::hand_over(callbacks, State { settings, logger, has_parts: false.into() })
}

pub unsafe extern "system" fn release(_: *mut abi::Factory, provider: *mut Provider) {
    // SAFETY: `create` made it.
    unsafe { Own::release(provider) };
}

unsafe extern "system" fn capability(
    this: *mut Provider,
    graph: *const OrtGraph,
    support: *mut c_void,
) -> Status {
    // SAFETY: `create` made the provider, and the graph lives during the call.
    let (state, graph) = unsafe { (Own::state(this), Graph::new(graph)) };
    let options = FusionOptions { version: abi::VERSION, drop_constant_initializers: true };
    guard(|| {
        for part in
            state.logger.during(|| partition::parts(graph, state.has_parts.load(Relaxed)))?
        {
            let nodes: Vec<_> = part.iter().map(|node| node.0).collect();
            let fuse = api::provider_api().add_nodes_to_fuse;
            // SAFETY: they are this graph's nodes, and the list is copied.
            unsafe { check(fuse(support, nodes.as_ptr(), nodes.len(), &options)) }?;
        }
        Ok(())
    })
}

unsafe extern "system" fn compile(
    this: *mut Provider,
    graphs: *const *const OrtGraph,
    fused: *const *const OrtNode,
    count: usize,
    kernels: *mut *mut abi::Kernel,
    _context_nodes: *mut *mut OrtNode,
) -> Status {
    // SAFETY: `create` made the provider.
    let State { settings, logger, has_parts } = unsafe { Own::state(this) };
    has_parts.store(true, Relaxed);
    guard(|| {
        let compile = |at| {
            // SAFETY: each list has `count` entries, which live during the call.
            let (graph, fused) =
                unsafe { (Graph::new(*graphs.add(at)), Node::new(*fused.add(at))) };
            kernel::Part::compile(graph, fused, settings)
        };
        let parts: hipwright::Result<Vec<_>> = logger.during(|| (0..count).map(compile).collect());
        for (at, part) in parts?.into_iter().enumerate() {
            // SAFETY: the list has `count` entries.
            unsafe { kernels.add(at).write(part.hand_over()) };
        }
        Ok(())
    })
}

unsafe extern "system" fn release_kernels(
    _: *mut Provider,
    kernels: *mut *mut abi::Kernel,
    count: usize,
) {
    // SAFETY: `compile` made each of them.
    (0..count).for_each(|at| unsafe { Object::<_, kernel::Part>::release(*kernels.add(at)) });
}
