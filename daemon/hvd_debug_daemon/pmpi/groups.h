/* Communicators, windows and files, each with its counts of collectives and messages.
 *
 * A new one is named after its parent, the number of the collective that made it, and its members.
 * All its members know these, so they agree on the name without communicating.
 */

struct members {
  uint64_t hash;
  int64_t note; /* 0 if some are not of this job */
  int peers;    /* how many ranks a message can go to */
  int own_rank; /* NOTHING in an intercommunicator */
};

struct group {
  struct entry entry;
  int64_t id; /* 0 if we cannot identify it */
  struct members members;
  int at;
  int users;     /* its handle, and the requests that may outlive that */
  int *counters; /* the word that counts each peer's sends, and then its receives; 0 until used */
};

static table groups;
static struct group unknown_group;
static int world_rank;

/* MPICH's handles are ints, and the rest of such an argument's word is arbitrary. */
#define KEY(handle) ((uint64_t)(word)(MPI_Comm)(handle))
#define KEY_AT(type, role) (ARGUMENT(role) ? (uint64_t)(word)(*(type *)ARGUMENT(role)) : 0)

static inline struct group *group_of(struct call *call) {
  uint64_t key = HAS(comm)           ? KEY(ARGUMENT(comm))
                 : HAS(window)       ? KEY(ARGUMENT(window))
                 : HAS(file)         ? (uint64_t)ARGUMENT(file)
                 : HAS(freed_window) ? KEY_AT(MPI_Win, freed_window)
                                     : KEY_AT(MPI_File, freed_file);
  struct group *found = find(groups, key);
  return found ? found : &unknown_group;
}

static inline void release(struct group *group) {
  if (!group || !group->id || --group->users) return;
  for (int i = 0; group->counters && i < 2 * group->members.peers; i++)
    if (group->counters[i] > UNCOUNTED_AT) push(&free_counters, group->counters[i]);
  push(&free_groups, group->at);
  free(group->counters);
  free(group);
}

static struct group *new_group(uint64_t origin, struct members members) {
  struct group *group = members.note && length(&free_groups) ? allocate(1, sizeof *group) : NULL;
  if (!group) return &unknown_group;
  int64_t id = mix(origin, members.hash) >> 1 | 1;
  *group = (struct group){.id = id, .members = members, .at = pop(&free_groups), .users = 1};
  ring[group->at + GROUP_ID].number = ring[group->at + GROUP_COLLECTIVES].number = 0;
  ring[group->at + GROUP_MEMBERS].number = members.note;
  ring[group->at + GROUP_ID].number = id;
  return group;
}

static void assign(uint64_t key, struct group *group) {
  release(group->id ? put(groups, key, group) : take(groups, key));
}

static inline int64_t count_collective(struct group *group) {
  return group->id ? ++ring[group->at + GROUP_COLLECTIVES].number : 0;
}

static inline int64_t count_message(struct group *group, int kind, int peer) {
  int peers = group->members.peers;
  if (peer < 0 || peer >= peers) return 0;
  if (!group->counters && !(group->counters = allocate(2 * peers, sizeof(int)))) return 0;
  int *at = &group->counters[kind == SEND ? peer : peers + peer];
  if (!*at && (*at = pop(&free_counters))) {
    int64_t words[COUNTER_WORDS] = {0, kind, peer, group->id};
    for (int i = 0; i < COUNTER_WORDS; i++) ring[*at + i].number = words[i];
  }
  if (!*at) *at = UNCOUNTED_AT;
  return ++ring[*at].number;
}

/* Prints a group's world ranks as runs of [first, step, count], and adds them to `members`.
 * Returns false if it cannot. */
static int print_ranks(FILE *text, MPI_Group group, struct members *members) {
  int size = 0, is_whole = 1;
  mpi.Group_size(group, &size);
  int *own = size ? allocate(2 * size, sizeof *own) : NULL;
  if (!own) return 0;
  int *ranks = own + size;
  for (int i = 0; i < size; i++) own[i] = i;
  MPI_Group world;
  mpi.Comm_group(mpi.world, &world);
  mpi.Group_translate_ranks(group, size, own, world, ranks);
  mpi.Group_free(&world);
  uint64_t hash = size;
  for (int i = 0; i < size; i++) hash = mix(hash, ranks[i]), is_whole &= ranks[i] >= 0;
  for (int first = 0, count; first < size; first += count) {
    int step = first + 1 < size ? ranks[first + 1] - ranks[first] : 1;
    for (count = 1; first + count < size && ranks[first + count] == ranks[first] + step * count;)
      count++;
    fprintf(text, "%s[%d, %d, %d]", first || members->peers ? ", " : "", ranks[first], step, count);
  }
  members->hash += hash; /* a sum, which is the same on both sides of an intercommunicator */
  if (!members->peers) members->peers = size;
  free(own);
  return is_whole;
}

/* An intercommunicator has `remote` members too. They come first, as peers count among them. */
static struct members members_of_group(MPI_Group local, MPI_Group remote) {
  struct members members = {.own_rank = NOTHING};
  int is_inter = remote != mpi.no_group;
  char *line = NULL;
  size_t size;
  FILE *text = open_memstream(&line, &size);
  if (!text) return GIVE_UP("it ran out of memory"), members;
  fprintf(text, "[%d, [", world_rank);
  int is_known = !is_inter || print_ranks(text, remote, &members);
  is_known &= print_ranks(text, local, &members);
  fprintf(text, "], %d]\n", is_inter);
  if (!fclose(text) && is_known) members.note = note(line);
  if (!is_inter) mpi.Group_rank(local, &members.own_rank);
  free(line);
  return members;
}

static struct members members_of(MPI_Comm comm) {
  MPI_Group local, remote = mpi.no_group;
  int is_inter;
  mpi.Comm_group(comm, &local);
  mpi.Comm_test_inter(comm, &is_inter);
  if (is_inter) mpi.Comm_remote_group(comm, &remote);
  struct members members = members_of_group(local, remote);
  mpi.Group_free(&local);
  if (is_inter) mpi.Group_free(&remote);
  return members;
}

/* For groups that no collective of a parent makes: they are numbered among those that are alike. */
static struct group *next_group(uint64_t origin, struct members members) {
  static table made;
  return new_group(mix(origin, ++*number_of(made, mix(origin, members.hash))), members);
}

/* Takes in the communicator, window or file that a collective of `parent` has made, if any. */
static inline void add_child(struct call *call, struct group *parent, int64_t sequence) {
  if (!(HAS(new_comm) || HAS(new_window) || HAS(new_file)) || !parent->id) return;
  struct members members = parent->members;
  if (HAS(new_comm) && !HAS(request)) { /* that of MPI_Comm_idup may not be used yet */
    MPI_Comm comm = *(MPI_Comm *)ARGUMENT(new_comm);
    if (comm == mpi.no_comm) return;
    members = members_of(comm);
  }
  uint64_t key = HAS(new_comm)     ? KEY_AT(MPI_Comm, new_comm)
                 : HAS(new_window) ? KEY_AT(MPI_Win, new_window)
                                   : KEY_AT(MPI_File, new_file);
  assign(key, new_group(mix(parent->id, sequence), members));
}

static int on_unknown_peers(struct call *call) {
  return forward_recorded(call, &(struct record){place_of(call, COLLECTIVE), 0, 0, NOTHING, NOTHING});
}

/* Only the new members call MPI_Comm_create_group, so it is the new group's first collective. */
static int on_create_group(struct call *call) {
  struct group *parent = group_of(call), *group = &unknown_group;
  MPI_Group chosen = (MPI_Group)ARGUMENT(group);
  if (parent->id && chosen && chosen != mpi.no_group) {
    struct members members = members_of_group(chosen, mpi.no_group);
    if (members.own_rank >= 0) group = next_group(~parent->id, members);
  }
  struct record record = {place_of(call, COLLECTIVE), group->id, count_collective(group), NOTHING, NOTHING};
  int error = forward_recorded(call, &record);
  if (!error && group->id) assign(KEY_AT(MPI_Comm, new_comm), group);
  return error;
}

/* The remote members are known only once MPI_Intercomm_create has returned. */
static int on_intercomm(struct call *call) {
  int error = on_unknown_peers(call);
  if (!error && *(MPI_Comm *)ARGUMENT(new_comm) != mpi.no_comm)
    assign(KEY_AT(MPI_Comm, new_comm), next_group(0, members_of(*(MPI_Comm *)ARGUMENT(new_comm))));
  return error;
}

static int on_comm_free(struct call *call) {
  assign(KEY_AT(MPI_Comm, freed_comm), &unknown_group);
  return forward_unlocked(call);
}
