//! What a device reports: completions and asynchronous events.

use crate::{Cq, Qp, Srq};

verbs_enum! {
    /// How a work request ended: `ibv_wc_status`.
    #[derive(Default)]
    #[allow(missing_docs, reason = "`description` says what each means")]
    Status {
        #[default]
        Success = 0 "SUCCESS",
        LocalLength = 1 "LOC_LEN_ERR",
        LocalQpOperation = 2 "LOC_QP_OP_ERR",
        LocalEecOperation = 3 "LOC_EEC_OP_ERR",
        LocalProtection = 4 "LOC_PROT_ERR",
        Flushed = 5 "WR_FLUSH_ERR",
        WindowBind = 6 "MW_BIND_ERR",
        BadResponse = 7 "BAD_RESP_ERR",
        LocalAccess = 8 "LOC_ACCESS_ERR",
        RemoteInvalidRequest = 9 "REM_INV_REQ_ERR",
        RemoteAccess = 10 "REM_ACCESS_ERR",
        RemoteOperation = 11 "REM_OP_ERR",
        RetryExceeded = 12 "RETRY_EXC_ERR",
        RnrRetryExceeded = 13 "RNR_RETRY_EXC_ERR",
        LocalRddViolation = 14 "LOC_RDD_VIOL_ERR",
        RemoteInvalidRdRequest = 15 "REM_INV_RD_REQ_ERR",
        RemoteAbort = 16 "REM_ABORT_ERR",
        InvalidEecNumber = 17 "INV_EECN_ERR",
        InvalidEecState = 18 "INV_EEC_STATE_ERR",
        Fatal = 19 "FATAL_ERR",
        ResponseTimeout = 20 "RESP_TIMEOUT_ERR",
        General = 21 "GENERAL_ERR",
    }
}

impl Status {
    /// The meaning, in a few words.
    pub const fn description(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::LocalLength => "local length error",
            Self::LocalQpOperation => "local QP operation error",
            Self::LocalEecOperation => "local EE context error",
            Self::LocalProtection => "local protection error",
            Self::Flushed => "flushed",
            Self::WindowBind => "window bind error",
            Self::BadResponse => "bad response",
            Self::LocalAccess => "local access error",
            Self::RemoteInvalidRequest => "remote invalid request",
            Self::RemoteAccess => "remote access error",
            Self::RemoteOperation => "remote operation error",
            Self::RetryExceeded => "retry exceeded",
            Self::RnrRetryExceeded => "RNR retry exceeded",
            Self::LocalRddViolation => "local RD domain violation",
            Self::RemoteInvalidRdRequest => "remote invalid RD request",
            Self::RemoteAbort => "remote abort",
            Self::InvalidEecNumber => "invalid EE context number",
            Self::InvalidEecState => "invalid EE context state",
            Self::Fatal => "fatal error",
            Self::ResponseTimeout => "response timeout",
            Self::General => "general error",
        }
    }
}

verbs_enum! {
    /// The kind of work that completed: `ibv_wc_opcode`.
    #[derive(Default)]
    CompletionOpcode {
        /// A SEND of any kind.
        #[default]
        Send = 0 "SEND",
        /// A WRITE.
        Write = 1 "RDMA_WRITE",
        /// A READ.
        Read = 2 "RDMA_READ",
        /// A compare-and-swap.
        CompareSwap = 3 "COMP_SWAP",
        /// A fetch-and-add.
        FetchAdd = 4 "FETCH_ADD",
        /// A window bind.
        BindWindow = 5 "BIND_MW",
        /// A local invalidation.
        LocalInvalidate = 6 "LOCAL_INV",
        /// A receive that a SEND filled.
        Recv = 128 "RECV",
        /// A receive that a WRITE with immediate consumed.
        RecvWriteImm = 129 "RECV_RDMA_WITH_IMM",
    }
}

bitflags::bitflags! {
    /// Which optional parts a completion has: `ibv_wc_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u32 {
        /// The first 40 bytes of the buffer hold the datagram's network header.
        const GRH = 1;
        /// `imm` holds immediate data.
        const WITH_IMM = 1 << 1;
        /// `imm` holds the key that was invalidated.
        const WITH_INV = 1 << 3;
        const _ = !0;
    }
}

/// The end of a work request. If it failed, only `id`, `status`, `qp_number` and `vendor_err`
/// mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The request's id.
    pub id: u64,
    /// How it ended.
    pub status: Status,
    /// The kind of work.
    pub opcode: CompletionOpcode,
    /// The device's own error code.
    pub vendor_err: u32,
    /// The bytes received or read.
    pub byte_len: u32,
    /// Immediate data in host byte order, or an invalidated key; `flags` says which.
    pub imm: u32,
    /// The local QP.
    pub qp_number: u32,
    /// The QP that sent a datagram.
    pub src_qp: u32,
    /// Which optional parts are present.
    pub flags: CompletionFlags,
    /// The entry of the pkey table that a datagram matched.
    pub pkey_index: u16,
    /// The LID that sent a datagram.
    pub slid: u16,
    /// The service level; for a datagram on RoCE, the kind of packet.
    pub sl: u8,
    /// When it completed, in nanoseconds of the device's clock; 0 where unknown.
    pub timestamp: u64,
}

verbs_enum! {
    /// What happened outside any work request: `ibv_event_type`.
    EventKind {
        /// A completion queue overran.
        CqError = 0 "CQ_ERR",
        /// A QP failed, and no completion could say so.
        QpFatal = 1 "QP_FATAL",
        /// A peer sent an invalid request.
        QpRequestError = 2 "QP_REQ_ERR",
        /// A peer broke the rules of access.
        QpAccessError = 3 "QP_ACCESS_ERR",
        /// A QP in RTR got its first packet.
        Established = 4 "COMM_EST",
        /// A QP in SQD has finished the work that it had begun.
        SqDrained = 5 "SQ_DRAINED",
        /// A QP moved to its alternate path.
        PathMigrated = 6 "PATH_MIG",
        /// A QP could not move to its alternate path.
        PathMigrationError = 7 "PATH_MIG_ERR",
        /// The device failed or was removed.
        DeviceFatal = 8 "DEVICE_FATAL",
        /// A port came up.
        PortActive = 9 "PORT_ACTIVE",
        /// A port went down.
        PortError = 10 "PORT_ERR",
        /// A port's LID changed.
        LidChange = 11 "LID_CHANGE",
        /// A port's pkey table changed.
        PkeyChange = 12 "PKEY_CHANGE",
        /// Another subnet manager took over.
        SmChange = 13 "SM_CHANGE",
        /// A shared receive queue failed.
        SrqError = 14 "SRQ_ERR",
        /// A shared receive queue fell below its limit.
        SrqLimitReached = 15 "SRQ_LIMIT_REACHED",
        /// A failed QP will take no more from its shared receive queue.
        LastWqeReached = 16 "QP_LAST_WQE_REACHED",
        /// The subnet manager wants subscriptions renewed.
        ClientReregister = 17 "CLIENT_REREGISTER",
        /// A port's GID table changed.
        GidChange = 18 "GID_CHANGE",
    }
}

/// The object that an event concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventSource {
    /// The whole device.
    Device,
    /// A port, by number.
    Port(u8),
    /// A completion queue.
    Cq(Cq),
    /// A queue pair.
    Qp(Qp),
    /// A shared receive queue.
    Srq(Srq),
}

/// Something that happened outside any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    /// What happened.
    pub kind: EventKind,
    /// To what.
    pub source: EventSource,
}
