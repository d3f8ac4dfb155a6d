// MPI hangs in C. `solver CASE` runs one; the file `armed` appears as its fault begins.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank;

static void arm(void) { fclose(fopen("armed", "w")); }

static void blocked(void) {
  if (rank == 1) {
    arm();
    sleep(1000);  // CULPRIT blocked
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

static void spinning(void) {
  volatile int is_converged = rank != 1;
  if (rank == 1) arm();
  while (!is_converged) continue;  // CULPRIT spinning
  MPI_Barrier(MPI_COMM_WORLD);
}

static void both_receive(void) {
  arm();
  MPI_Recv(NULL, 0, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);  // CULPRIT both_receive
}

static void diverged(void) {
  int value = 0;
  arm();
  if (rank == 2) MPI_Barrier(MPI_COMM_WORLD);  // CULPRIT diverged
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

// Healthy, though rank 1 is nearly always in the same call. Only a counter on the heap changes.
static void steps(void) {
  int *state = calloc(2, sizeof *state);
  for (arm(); !state[1]; state[0]++) {
    if (rank == 0) usleep(100000);
    state[1] = rank == 0 && access("release", F_OK) == 0;
    MPI_Allreduce(MPI_IN_PLACE, &state[1], 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  }
}

// For a Python program, which loads this file as a library.
int synchronize(void) { return MPI_Barrier(MPI_COMM_WORLD) + 1; }

int main(int argc, char **argv) {
  const char *launched = getenv("PMI_RANK") ? getenv("PMI_RANK") : getenv("OMPI_COMM_WORLD_RANK");
  if (!strcmp(argv[1], "never_joins") && atoi(launched) == 1) {
    arm();
    sleep(1000);  // CULPRIT never_joins
  }
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (!strcmp(argv[1], "blocked")) blocked();
  if (!strcmp(argv[1], "spinning")) spinning();
  if (!strcmp(argv[1], "both_receive")) both_receive();
  if (!strcmp(argv[1], "diverged")) diverged();
  if (!strcmp(argv[1], "steps")) steps();
  MPI_Finalize();
  return 0;
}
