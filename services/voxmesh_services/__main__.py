from voxmesh_services.cli import main

main(prog_name="voxmesh")
