"""The list of all tables, on which backup, restore, subject export, key rotation and expiry depend."""

from sqlalchemy.schema import sort_tables

from earmark.db.tables.access import ApiKey, RateLimitWindow, StaffMember, StaffSession
from earmark.db.tables.base import Table
from earmark.db.tables.diarization import DiarizationJob, JobAudio, JobSpeaker
from earmark.db.tables.evaluation import LabeledCall
from earmark.db.tables.fraud import Fingerprint, FraudCase, ListedVoiceprint, RetainedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.metadata import DeploymentMetadata
from earmark.db.tables.networks import NetworkChunk
from earmark.db.tables.privacy import AuditEvent, DecisionRecord, JournalEntry, OptOut, WatchlistHit
from earmark.db.tables.speakers import Recording, Speaker
from earmark.db.tables.streaming import LiveCall, Webhook, WebhookDelivery
from earmark.db.tables.training import ErasureLogEntry, GroupModel, ModelVersion, RefitJob, SpeakerModel, Worker

MAPPED_CLASSES: tuple[type[Table], ...] = (
    ApiKey,
    AuditEvent,
    DecisionRecord,
    DeploymentMetadata,
    DiarizationJob,
    ErasureLogEntry,
    Fingerprint,
    FraudCase,
    Group,
    GroupModel,
    JobAudio,
    JobSpeaker,
    JournalEntry,
    LabeledCall,
    ListedVoiceprint,
    LiveCall,
    ModelVersion,
    NetworkChunk,
    OptOut,
    RateLimitWindow,
    Recording,
    RefitJob,
    RetainedVoiceprint,
    Speaker,
    SpeakerModel,
    StaffMember,
    StaffSession,
    WatchlistHit,
    Webhook,
    WebhookDelivery,
    Worker,
)

# In topological order: each table follows those that it references.
ALL_TABLES = tuple(sort_tables([Table.metadata.tables[mapped.__tablename__] for mapped in MAPPED_CLASSES]))
