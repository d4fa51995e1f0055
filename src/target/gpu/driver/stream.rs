//! Queues of device work, the events that order and time them, and graphs that replay them.

use std::ffi::{c_int, c_uint};
use std::mem::ManuallyDrop;
use std::ptr;
use std::time::{Duration, Instant};

use super::api::{Handle, SUCCESS};
use super::{Architecture, Arguments, Device, DeviceAddress, Function, Launch, Vendor};
use crate::target::NativeStream;
use crate::{Error, Result};

pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const CAPTURE_THREAD_LOCAL: c_int = 1;

/// A queue whose work runs in order, and independently of other streams except on a Radeon,
/// where all are one queue.
///
/// The runtime checks the device addresses of copies against its allocations. Copying nothing is
/// allowed and does nothing.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    handle: Handle,
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    device: Device,
    handle: Handle,
}

/// Captured work, with its grids, arguments and addresses baked in.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    handle: Handle,
}

/// A graph of launches whose grids and arguments can be changed between replays.
#[derive(Debug)]
pub struct EditableGraph {
    graph: Graph,
    nodes: Vec<Handle>,
    /// It owns the nodes.
    _template: Template,
}

/// What a capture gives, and a graph is instantiated from.
#[derive(Debug)]
struct Template {
    device: Device,
    handle: Handle,
}

impl EditableGraph {
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Changes the launch at `position`, which is of `function`. Queued replays stay as they were.
    pub fn edit(
        &mut self,
        position: usize,
        function: &Function,
        grid: [u32; 3],
        arguments: &Arguments,
    ) -> Result<()> {
        let handles = [self.graph.handle, self.nodes[position]];
        self.graph.device.runtime()?.edit_node(handles, function.handle, grid, arguments)
    }
}

impl Device {
    /// Whether every stream is the runtime's default one, which cannot capture graphs.
    ///
    /// A second hardware queue keeps a Radeon at high power while it idles. A user who sets
    /// `GPU_MAX_HW_QUEUES` has chosen their number, and gets streams.
    fn has_one_queue(&self) -> bool {
        matches!(self.architecture(), Architecture::Gfx(0x1000..))
            && std::env::var_os("GPU_MAX_HW_QUEUES").is_none()
    }

    /// Whether runs may replay graphs. Before 6.2, HIP frees a graph even while a replay is queued.
    pub fn replays_graphs(&self) -> bool {
        let is_old_hip =
            self.architecture().vendor() == Vendor::Amd && self.driver_version() < (6, 2);
        !is_old_hip && !self.has_one_queue()
    }

    pub fn stream(&self) -> Result<Stream> {
        let mut handle = Handle::default();
        if self.has_one_queue() {
            return Ok(Stream { device: self.clone(), handle });
        }
        // SAFETY: writes one handle.
        self.call("creating a stream", |c| unsafe {
            (c.stream_create)(&mut handle, STREAM_NON_BLOCKING)
        })?;
        Ok(Stream { device: self.clone(), handle })
    }

    /// Someone else's stream.
    pub fn borrow_stream(&self, stream: NativeStream) -> ManuallyDrop<Stream> {
        let handle = Handle(ptr::with_exposed_provenance_mut(stream.handle()));
        // Devices last as long as the process, so the clone that is never dropped costs nothing.
        ManuallyDrop::new(Stream { device: self.clone(), handle })
    }

    /// An event that only orders work.
    pub fn event(&self) -> Result<Event> {
        self.event_with(EVENT_DISABLE_TIMING)
    }

    /// An event that also notes the time.
    pub fn timed_event(&self) -> Result<Event> {
        self.event_with(0)
    }

    fn event_with(&self, flags: c_uint) -> Result<Event> {
        let mut handle = Handle::default();
        // SAFETY: writes one handle.
        self.call("creating an event", |c| unsafe { (c.event_create)(&mut handle, flags) })?;
        Ok(Event { device: self.clone(), handle })
    }
}

impl Stream {
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its handle, which is of use only while the stream lives.
    pub(crate) fn native(&self) -> NativeStream {
        // SAFETY: the crate uses the handle only while it holds the stream.
        unsafe { NativeStream::new(self.handle.0.expose_provenance()) }
    }

    /// Waits for everything queued so far. A kernel's fault surfaces here.
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_unless(|| Ok(()))
    }

    /// As [`Self::synchronize`], but leaves the work running as soon as `give_up` fails.
    pub fn synchronize_unless(&self, give_up: fn() -> Result<()>) -> Result<()> {
        // SAFETY: the stream is alive.
        self.device.poll(&|c| unsafe { (c.stream_query)(self.handle) }, give_up)?;
        // SAFETY: the stream is alive.
        self.device.call("running queued work", |c| unsafe { (c.stream_synchronize)(self.handle) })
    }

    /// Copies to the device after the queued work, and waits.
    pub fn upload(&self, to: DeviceAddress, from: &[u8]) -> Result<()> {
        // SAFETY: `from` is borrowed until the stream is idle.
        unsafe { self.enqueue_upload(to, from)? };
        self.synchronize()
    }

    /// Copies from the device after the queued work, and waits.
    pub fn download(&self, to: &mut [u8], from: DeviceAddress) -> Result<()> {
        // SAFETY: `to` is borrowed until the stream is idle.
        unsafe { self.enqueue_download(to, from)? };
        self.synchronize()
    }

    /// Queues a copy to the device. To be captured, `from` must be pinned.
    ///
    /// # Safety
    /// `from` must live, unchanged, until the copy has run.
    pub unsafe fn enqueue_upload(&self, to: DeviceAddress, from: &[u8]) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.device.call("copying to the device", |c| unsafe {
            if from.is_empty() {
                SUCCESS
            } else {
                (c.upload)(to, from.as_ptr(), from.len(), self.handle)
            }
        })
    }

    /// Queues a copy from the device. To be captured, `to` must be pinned.
    ///
    /// # Safety
    /// `to` must live, untouched, until the copy has run.
    pub unsafe fn enqueue_download(&self, to: &mut [u8], from: DeviceAddress) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.device.call("copying from the device", |c| unsafe {
            if to.is_empty() {
                SUCCESS
            } else {
                (c.download)(to.as_mut_ptr(), from, to.len(), self.handle)
            }
        })
    }

    /// Queues a copy within the device.
    pub fn copy(&self, to: DeviceAddress, from: DeviceAddress, bytes: usize) -> Result<()> {
        // SAFETY: touches no host memory.
        self.device.call("copying within the device", |c| unsafe {
            if bytes == 0 { SUCCESS } else { (c.copy)(to, from, bytes, self.handle) }
        })
    }

    /// Queues setting `bytes` bytes to `value`.
    pub fn fill(&self, to: DeviceAddress, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: touches no host memory.
        self.device.call("filling memory", |c| unsafe {
            if bytes == 0 { SUCCESS } else { (c.fill)(to, value, bytes, self.handle) }
        })
    }

    /// Queues a kernel. The arguments are copied at once.
    ///
    /// # Safety
    /// `arguments` must be those that the kernel declares. The function, and all memory that
    /// it touches, must live until it has run.
    pub unsafe fn launch(
        &self,
        function: &Function,
        launch: &Launch,
        arguments: &Arguments,
    ) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        self.device.architecture().check_launch(launch).map_err(|it| it.at(function.name()))?;
        let can_overlap = matches!(self.device.architecture(), Architecture::Sm(90..));
        let launch = Launch { overlap: launch.overlap && can_overlap, ..*launch };
        let runtime = self.device.runtime()?;
        // SAFETY: passed on to the caller.
        match unsafe { runtime.launch(function.handle, &launch, arguments, self.handle) } {
            SUCCESS => Ok(()),
            status => {
                runtime.check(status, &format!("launching `{}` as {launch:?}", function.name()))
            }
        }
    }

    /// Marks the end of the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.device
            .call("recording an event", |c| unsafe { (c.event_record)(event.handle, self.handle) })
    }

    /// Holds later work back until the work that `event` last marked has run.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.device
            .call("joining streams", |c| unsafe { (c.stream_wait)(self.handle, event.handle, 0) })
    }

    /// Captures what `enqueue` queues, without running it.
    ///
    /// Another stream joins the capture by waiting for an event recorded here, and this stream
    /// must wait for it in turn before the end. Meanwhile this thread may not allocate, free or
    /// synchronise; other threads may.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.capture_with_template(enqueue).map(|(graph, _)| graph)
    }

    /// The same for an `enqueue` that only launches kernels, and only here.
    pub fn capture_editable(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<EditableGraph> {
        let (graph, template) = self.capture_with_template(enqueue)?;
        let nodes = self.device.runtime()?.editable_nodes(template.handle)?;
        Ok(EditableGraph { graph, nodes, _template: template })
    }

    fn capture_with_template(
        &self,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<(Graph, Template)> {
        const DOING: &str = "capturing a graph";
        if self.handle.0.is_null() || !self.device.replays_graphs() {
            return Err(Error::unsupported("this stream cannot capture a graph"));
        }
        let device = &self.device;
        let runtime = device.runtime()?;
        let calls = runtime.shared();
        // SAFETY: the stream is alive.
        let status = unsafe { (calls.capture_begin)(self.handle, CAPTURE_THREAD_LOCAL) };
        runtime.check(status, DOING)?;
        let queued = enqueue();

        // The capture must end whatever happened, or the stream is lost.
        let (mut template, mut handle) = (Handle::default(), Handle::default());
        // SAFETY: writes one handle.
        let ended =
            runtime.check(unsafe { (calls.capture_end)(self.handle, &mut template) }, DOING);
        let template = Template { device: device.clone(), handle: template };
        queued.and(ended)?;
        // SAFETY: writes one handle.
        let status = unsafe { (calls.graph_instantiate)(&mut handle, template.handle, 0) };
        runtime.check(status, DOING)?;
        Ok((Graph { device: device.clone(), handle }, template))
    }

    /// Queues a graph. Replays of one graph never overlap each other.
    ///
    /// # Safety
    /// Every function and all memory that the graph captured must live until it has run.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.device
            .call("replaying a graph", |c| unsafe { (c.replay_launch)(graph.handle, self.handle) })
    }
}

impl Event {
    /// Waits for the work that this event marks.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.device.poll(&|c| unsafe { (c.event_query)(self.handle) }, || Ok(()))?;
        // SAFETY: the event is alive.
        self.device.call("running queued work", |c| unsafe { (c.event_synchronize)(self.handle) })
    }

    /// Waits for that work, but not much past `limit`.
    pub fn wait_until(&self, limit: Instant) -> Result<()> {
        self.device.poll(
            &|c| match Instant::now() < limit {
                // SAFETY: the event is alive.
                true => unsafe { (c.event_query)(self.handle) },
                false => SUCCESS,
            },
            || Ok(()),
        )
    }

    /// Waits for this event and gives the device's time since `start`. Both must be timed events.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: writes one float.
        self.device.call("reading a timer", |c| unsafe {
            (c.event_elapsed)(&mut milliseconds, start.handle, self.handle)
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.handle.0.is_null() {
            // SAFETY: we own the stream; its queued work still runs.
            self.device.release(|c| unsafe { (c.stream_destroy)(self.handle) });
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event.
        self.device.release(|c| unsafe { (c.event_destroy)(self.handle) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: we own the graph; a replay in flight still completes.
        self.device.release(|c| unsafe { (c.replay_destroy)(self.handle) });
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        if !self.handle.0.is_null() {
            // SAFETY: an instantiated graph does not depend on its template.
            self.device.release(|c| unsafe { (c.graph_destroy)(self.handle) });
        }
    }
}
