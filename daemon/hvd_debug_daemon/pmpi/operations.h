/* Collectives, messages, probes and locks. */

#define MAX_POLLS 32

static int64_t bytes_note;

/* The size on which all members must agree. Their counts may differ, if their types do. */
static inline int64_t bytes_of(struct call *call, struct group *group) {
  if (!HAS(count) || !group->id || group->members.own_rank < 0) return NOTHING;
  int is_root = HAS(root_count) && INT(root) == group->members.own_rank;
  word given = is_root ? ARGUMENT(root_count) : ARGUMENT(count);
  MPI_Count count = call->function->is_large ? given : (int)given, size = 0;
  MPI_Datatype type = (MPI_Datatype)(is_root ? ARGUMENT(root_type) : ARGUMENT(type));
  if (count > 0 && type && type != mpi.no_type) mpi.Type_size_x(type, &size);
  return count * size;
}

static int on_collective(struct call *call) {
  struct group *group = group_of(call);
  int64_t bytes = bytes_of(call, group);
  struct record record = {place_of(call, COLLECTIVE), group->id, count_collective(group),
                          HAS(root) ? INT(root) : NOTHING, bytes, bytes < 0 ? 0 : bytes_note};
  int frees = group->id && (HAS(freed_window) || HAS(freed_file));
  if (frees) take(groups, group->entry.key);
  int error = HAS(request) ? forward_posted(call, group, COLLECTIVE, record) : forward_recorded(call, &record);
  if (frees) release(group);
  else if (!error) add_child(call, group, record.sequence);
  return error;
}

static inline struct record message(struct call *call, struct group *group, int kind) {
  int peer = kind == SEND ? INT(dest) : INT(source);
  int tag = kind == SEND ? INT(send_tag) : INT(receive_tag);
  return (struct record){place_of(call, kind), group->id, 0, peer, tag};
}

/* Sends are counted as they begin, and receives as they complete. */
static inline struct record counted_send(struct call *call, struct group *group) {
  struct record record = message(call, group, SEND);
  record.sequence = count_message(group, SEND, record.peer);
  return record;
}

/* Only a status tells who has answered a receive from any source. */
static inline void ask_for_source(struct call *call, MPI_Status *status) {
  if (HAS(status) && INT(source) == MPI_ANY_SOURCE && ARGUMENT(status) == (word)MPI_STATUS_IGNORE)
    ARGUMENT(status) = (word)status;
}

static inline void count_received(struct call *call) {
  int is_any = INT(source) == MPI_ANY_SOURCE;
  count_message(group_of(call), RECEIVE, is_any ? ((MPI_Status *)ARGUMENT(status))->MPI_SOURCE : INT(source));
}

/* A blocking send, a blocking receive, or both at once. */
static int on_message(struct call *call) {
  struct group *group = group_of(call);
  struct record record;
  MPI_Status status;
  int send = 0, receive = 0;
  double time = now();
  if (HAS(dest) && INT(dest) != MPI_PROC_NULL)
    record = counted_send(call, group), send = begin(&record, WAITED_ON, time);
  if (HAS(source) && INT(source) != MPI_PROC_NULL)
    record = message(call, group, RECEIVE), receive = begin(&record, WAITED_ON, time);
  ask_for_source(call, &status);
  int error = forward_unlocked(call);
  if (receive && !error) count_received(call);
  time = now();
  end(send, time);
  end(receive, time);
  return error;
}

static int on_post(struct call *call) {
  struct group *group = group_of(call);
  return HAS(dest) ? forward_posted(call, group, SEND, counted_send(call, group))
                   : forward_posted(call, group, RECEIVE, message(call, group, RECEIVE));
}

/* MPI_Send_init and the like, which say what each start of their request will do. */
static int on_persistent(struct call *call) {
  int error = forward_unlocked(call), kind = HAS(dest) ? SEND : RECEIVE;
  struct group *group = group_of(call);
  struct request *request = error ? NULL : new_request(group, kind, message(call, group, kind));
  if (request) request->is_persistent = 1, keep(request_key(call, 0), request);
  return error;
}

/* A call whose messages we do not follow. The counts then prove nothing. */
static int on_uncounted(struct call *call) {
  ring[MISCOUNTED_AT].number = 1;
  return forward_unlocked(call);
}

static int on_probe(struct call *call) {
  struct record record = message(call, group_of(call), RECEIVE);
  return forward_recorded(call, &record);
}

/* MPI_Iprobe and MPI_Improbe. Those that find nothing make one posted receive, which is polled. */
static int on_poll(struct call *call) {
  static struct { uint64_t key; int slot; } polls[MAX_POLLS];
  static unsigned made;
  MPI_Status status;
  ask_for_source(call, &status);
  int error = forward_unlocked(call), at = 0;
  if (error) return error;
  struct group *group = group_of(call);
  uint64_t key = mix(mix(group->id, INT(source)), INT(receive_tag)) | 1;
  while (at < MAX_POLLS && polls[at].key != key) at++;
  if (*(int *)ARGUMENT(flag)) {
    if (at < MAX_POLLS) forget(polls[at].slot), polls[at].key = polls[at].slot = 0;
    if (HAS(status) && INT(source) != MPI_PROC_NULL) { /* MPI_Improbe takes the message */
      struct record record = message(call, group, RECEIVE);
      double time = now();
      count_received(call);
      end(begin(&record, WAITED_ON, time), time);
    }
    return error;
  }
  double time = now();
  if (at == MAX_POLLS) {
    struct record record = message(call, group, RECEIVE);
    forget(polls[at = made++ % MAX_POLLS].slot);
    polls[at].key = key;
    polls[at].slot = length(&free_slots) > SPARE_SLOTS ? begin(&record, POSTED, time) : 0;
  }
  polled(polls[at].slot, time);
  return error;
}

/* A lock that is held stays posted. MPI may put off taking it until a flush or an unlock. */
static table locks;

static uint64_t lock_key(struct call *call) {
  return mix(KEY(ARGUMENT(window)), HAS(dest) ? INT(dest) : INT_MIN);
}

static struct record lock_record(struct call *call) {
  struct request *held = find(locks, lock_key(call));
  int is_exclusive = HAS(lock_type) ? INT(lock_type) == MPI_LOCK_EXCLUSIVE : held && held->record.tag;
  return (struct record){place_of(call, LOCK), group_of(call)->id, 0, HAS(dest) ? INT(dest) : NOTHING, is_exclusive};
}

static int on_flush(struct call *call) {
  struct record record = lock_record(call);
  return forward_recorded(call, &record);
}

static int on_lock(struct call *call) {
  int error = on_flush(call);
  if (error || (HAS(dest) && INT(dest) == MPI_PROC_NULL)) return error;
  struct request *held = new_request(group_of(call), LOCK, lock_record(call));
  if (held) activate(held, now()), discard(put(locks, lock_key(call), held), 0);
  return error;
}

static int on_unlock(struct call *call) {
  int error = on_flush(call);
  discard(take(locks, lock_key(call)), 0);
  return error;
}
