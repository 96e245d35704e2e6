//! A one-way queue of messages from a worker to a helper, in dynamic shared memory.
use super::memory::Context;
use super::process::Child;
use super::version;
use pgrx::pg_sys as sys;
use std::ptr::null_mut;

const SIZE: usize = 1 << 20;

pub struct Mailbox {
    segment: *mut sys::dsm_segment,
    queue: *mut sys::shm_mq_handle,
    /// The queue points to its handle.
    reader: Option<Child>,
}

impl Mailbox {
    pub fn create() -> Mailbox {
        // SAFETY: the segment is pinned to this process, and the queue fills it.
        unsafe {
            Context::top().run(|| {
                let segment = sys::dsm_create(SIZE, 0);
                sys::dsm_pin_mapping(segment);
                let queue = sys::shm_mq_create(sys::dsm_segment_address(segment), SIZE);
                sys::shm_mq_set_sender(queue, sys::MyProc);
                Mailbox { segment, queue: sys::shm_mq_attach(queue, segment, null_mut()), reader: None }
            })
        }
    }

    pub fn address(&self) -> u32 {
        // SAFETY: the segment is attached.
        unsafe { sys::dsm_segment_handle(self.segment) }
    }

    /// Lets `send` notice a reader that died before it attached.
    pub fn expect(&mut self, reader: Child) {
        // SAFETY: the handle is dropped after the queue.
        unsafe { sys::shm_mq_set_handle(self.queue, self.reader.insert(reader).0) }
    }

    pub fn has_lost_reader(&self) -> bool {
        self.reader.as_ref().is_some_and(Child::has_ended)
    }

    /// `None` if the sender has gone.
    pub fn attach(address: u32) -> Option<Mailbox> {
        // SAFETY: the segment is one that `create` made.
        unsafe {
            Context::top().run(|| {
                let segment: *mut sys::dsm_segment = sys::dsm_attach(address).as_mut()?;
                sys::dsm_pin_mapping(segment);
                let queue = sys::dsm_segment_address(segment).cast();
                sys::shm_mq_set_receiver(queue, sys::MyProc);
                Some(Mailbox { segment, queue: sys::shm_mq_attach(queue, segment, null_mut()), reader: None })
            })
        }
    }

    /// Waits for room. False if the reader has gone.
    pub fn send(&mut self, message: &[u8]) -> bool {
        // SAFETY: the queue is attached.
        unsafe { version::queue_send(self.queue, message) == sys::shm_mq_result::SHM_MQ_SUCCESS }
    }

    /// Waits for a message. `None` once the sender has gone.
    pub fn receive(&mut self) -> Option<&[u8]> {
        let mut length = 0;
        let mut data = null_mut();
        // SAFETY: the message stays in place until the next call, which the borrow forbids.
        unsafe {
            (sys::shm_mq_receive(self.queue, &mut length, &mut data, false) == sys::shm_mq_result::SHM_MQ_SUCCESS)
                .then(|| std::slice::from_raw_parts(data.cast(), length))
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: neither is used again.
        unsafe {
            sys::shm_mq_detach(self.queue);
            sys::dsm_detach(self.segment);
        }
    }
}
