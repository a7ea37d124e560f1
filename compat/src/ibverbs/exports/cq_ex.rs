//! Extended CQs, which are polled one completion at a time, and read one field at a time.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::context_at;
use crate::boundary::{Errno, Result, fast, given, pointer};
use crate::ibverbs::abi::*;
use crate::ibverbs::cq::Cq;

const EMPTY: Errno = Errno(libc::ENOENT);

/// A function that gives a field of the current completion.
macro_rules! reader {
    ($field:ident: $ty:ty) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq) -> $ty {
            // SAFETY: the module's contract, by which a poll has been started.
            unsafe { Cq::for_reading(cq).map_or(0, |cq| cq.current.with(|wc| wc.$field.into())) }
        }
        let read: Read<$ty> = Some(read);
        read
    }};
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    wanted: *const ibv_cq_init_attr_ex,
) -> *mut ibv_cq {
    pointer(|| {
        // SAFETY: the module's contract.
        let (context, wanted) = unsafe { (context_at(context)?, given(wanted)?) };
        Errno::OPNOTSUPP.unless(wanted.wc_flags & !IBV_WC_STANDARD_FLAGS == 0)?;
        Errno::INVAL.unless(wanted.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0)?;
        let has_other_flags = wanted.flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0;
        Errno::OPNOTSUPP.unless(wanted.comp_mask == 0 || !has_other_flags)?;
        Errno::INVAL.unless(wanted.comp_vector == 0)?;
        // As in libmlx4, a field that was not asked for has no reader.
        let has = |flag: u64| wanted.wc_flags & flag != 0;
        let c = ibv_cq {
            channel: wanted.channel,
            cq_context: wanted.cq_context,
            cqe: wanted.cqe.try_into()?,
            start_poll: Some(start_poll),
            next_poll: Some(next_poll),
            end_poll: Some(end_poll),
            read_opcode: reader!(opcode: u32),
            read_vendor_err: reader!(vendor_err: u32),
            read_wc_flags: reader!(wc_flags: u32),
            read_byte_len: reader!(byte_len: u32).filter(|_| has(IBV_WC_EX_WITH_BYTE_LEN)),
            read_imm_data: reader!(imm_data: u32).filter(|_| has(IBV_WC_EX_WITH_IMM)),
            read_qp_num: reader!(qp_num: u32).filter(|_| has(IBV_WC_EX_WITH_QP_NUM)),
            read_src_qp: reader!(src_qp: u32).filter(|_| has(IBV_WC_EX_WITH_SRC_QP)),
            read_slid: reader!(slid: u32).filter(|_| has(IBV_WC_EX_WITH_SLID)),
            read_sl: reader!(sl: u8).filter(|_| has(IBV_WC_EX_WITH_SL)),
            read_dlid_path_bits: reader!(dlid_path_bits: u8)
                .filter(|_| has(IBV_WC_EX_WITH_DLID_PATH_BITS)),
            ..Default::default()
        };
        Cq::create(context, c)
    })
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq, options: *const ibv_poll_cq_attr) -> c_int {
    // SAFETY: the module's contract.
    fast::errno(
        #[inline(always)]
        || unsafe {
            let cq = Cq::of(cq)?;
            Errno::INVAL.unless(given(options)?.comp_mask == 0)?;
            cq.current.lock();
            advance(cq).inspect_err(|_| cq.current.unlock())
        },
    )
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the module's contract, by which a poll has been started.
    fast::errno(
        #[inline(always)]
        || unsafe { advance(Cq::of(cq)?) },
    )
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq) {
    // SAFETY: the module's contract, by which a poll has been started.
    let _ = unsafe { Cq::of(cq).map(|cq| cq.current.unlock()) };
}

/// # Safety
///
/// This thread must hold the lock of `cq.current`.
#[inline(always)]
unsafe fn advance(cq: &Cq) -> Result {
    // SAFETY: the lock keeps other threads from these fields, and a poll writes only whole entries.
    unsafe {
        cq.current.with(
            #[inline(always)]
            |current| {
                let wc = &mut *std::ptr::from_mut(current).cast::<MaybeUninit<ibv_wc>>();
                let mut queue = cq.queue.lock();
                if !queue.poll_quickly(wc) {
                    std::hint::cold_path();
                    EMPTY.unless(queue.poll(std::slice::from_mut(wc))? == 1)?;
                }
                ((*cq.c()).wr_id, (*cq.c()).status) = (current.wr_id, current.status);
                Ok(())
            },
        )
    }
}
