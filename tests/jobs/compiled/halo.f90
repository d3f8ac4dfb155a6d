! Rank 1 sleeps in a module's procedure, while rank 0 waits for its message.
module halo
contains
  subroutine exchange(rank)
    include 'mpif.h'
    integer :: rank, edge, error
    if (rank == 1) then
      open (10, file='armed')
      call sleep(1000)  ! CULPRIT halo
    end if
    call MPI_Recv(edge, 1, MPI_INTEGER, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
  end subroutine
end module

program main
  use halo
  include 'mpif.h'
  integer :: rank, error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call exchange(rank)
  call MPI_Finalize(error)
end program
